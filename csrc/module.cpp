// The fp8comm._C module: the types of a launch. Each backend adds a submodule that runs one.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "codec/changes.h"
#include "codec/launch.h"
#include "codec/operands.h"
#include "codec/snapshots.h"
#include "codec/supported.h"

namespace py = pybind11;
using namespace py::literals;

namespace fp8comm {

void bind_cpu(py::module_ module);
// Null in a build without CUDA. Unlike a macro, this lets both builds share this file's object.
[[gnu::weak, gnu::visibility("hidden")]] void bind_cuda(py::module_ module);
void bind_signals(py::module_ module);

namespace {

template <typename T = uint8_t>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

// Its Python twin has checked it.
Table make_table(const Codec& codec, const std::vector<std::array<int64_t, 9>>& segments,
                 const std::vector<std::array<int64_t, 2>>& peers,
                 const std::vector<std::array<int64_t, 3>>& homes, int64_t peer_stride, int max_sms,
                 int base_shift, int flags_index) {
  check_is_implemented(codec);
  Table table{codec, {}, {}, {}, peer_stride, max_sms, base_shift, flags_index};
  for (const auto& s : segments) {
    table.segments.push_back({s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8]});
  }
  for (const auto& p : peers) table.peers.push_back({p[0], p[1]});
  for (const auto& h : homes) table.homes.push_back({h[0], h[1], h[2]});
  return table;
}

// Turns addresses into distances from the lowest, so that no packed offset can turn into kOwn.
// An empty tensor's is 0, and stays so.
uint8_t* subtract_lowest(std::vector<int64_t>& addresses) {
  int64_t lowest = 0;
  for (const int64_t address : addresses) {
    if (address != 0 && (lowest == 0 || address < lowest)) lowest = address;
  }
  for (int64_t& address : addresses) address -= address == 0 ? 0 : lowest;
  return at(lowest);
}

void bind_enums(py::module_& module) {
  py::enum_<Kernel>(module, "Kernel")
      .value("amax", Kernel::kAmax)
      .value("pack", Kernel::kPack)
      .value("unpack", Kernel::kUnpack)
      .value("reduce", Kernel::kReduce);
  py::enum_<DType>(module, "DType")
      .value("float32", DType::kFloat32)
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("bytes", DType::kBytes);
  py::enum_<Element>(module, "Element")
      .value("e4m3", Element::kE4M3)
      .value("e5m2", Element::kE5M2)
      .value("e2m1", Element::kE2M1)
      .value("int2", Element::kInt2)
      .value("int4", Element::kInt4)
      .value("int6", Element::kInt6)
      .value("int8", Element::kInt8)
      .value("cubic", Element::kCubic)
      .value("exact", Element::kExact);
  py::enum_<Rule>(module, "Rule")
      .value("float", Rule::kFloat)
      .value("bf16", Rule::kBf16)
      .value("mx", Rule::kMx)
      .value("nv", Rule::kNv)
      .value("hadamard", Rule::kHadamard)
      .value("none", Rule::kNone);
}

void bind_operands(py::module_& module) {
  py::class_<Operands>(module, "Operands")
      .def(py::init([](uintptr_t tensor, uintptr_t data, uintptr_t scales, uintptr_t amax) {
        return Operands{{at(tensor), at(data), at(scales), at(amax)}, {}, {}};
      }))
      .def("set_tensors",
           [](Operands& self, std::vector<int64_t> addresses) {
             self.tensor = subtract_lowest(addresses);
             self.tensor_shifts = std::move(addresses);
           })
      .def("set_messages",
           [](Operands& self, std::vector<int64_t> addresses) {
             self.data = self.scales = self.amax = subtract_lowest(addresses);
             self.peer_shifts = std::move(addresses);
           })
      .def("set_scale",
           [](Operands& self, uintptr_t scale, uintptr_t seen_amax) {
             self.scale = at<float>(scale);
             self.seen_amax = at<float>(seen_amax);
           })
      .def("set_key", [](Operands& self, uintptr_t key) { self.key = at<uint64_t>(key); })
      .def("set_feedback",
           [](Operands& self, uintptr_t residual, DType dtype, uintptr_t gain, uintptr_t flag) {
             self.residual = at(residual);
             self.residual_dtype = dtype;
             self.gain = at<float>(gain);
             self.overflowed = at<int32_t>(flag);
           })
      .def("set_sum", [](Operands& self, uintptr_t sum, DType dtype, float factor, float divisor) {
        self.sum = at(sum);
        self.sum_dtype = dtype;
        self.factor = factor;
        self.divisor = divisor;
      });
}

// Their Python callers have checked them.
void bind_jobs(py::module_& module) {
  py::class_<ColumnPack>(module, "ColumnPack")
      .def(py::init([](const Codec& codec, uintptr_t plain, int64_t rows, int64_t cols,
                       uintptr_t data, uintptr_t scales, uintptr_t amax, uintptr_t key) {
        check_is_implemented(codec);
        if (codec.block_rows != 1 || codec.rule == Rule::kNone || codec.dtype == DType::kBytes) {
          throw py::value_error("only blocks that lie in one row are packed by column");
        }
        return ColumnPack{codec,    at(plain),  rows,     cols,
                          at(data), at(scales), at(amax), at<uint64_t>(key)};
      }));
  py::class_<Transposition>(module, "Transposition")
      .def(py::init([](uintptr_t from, uintptr_t to, int64_t rows, int64_t cols, int bits) {
        return Transposition{at(from), at(to), rows, cols, bits};
      }));
  py::class_<Swizzle>(module, "Swizzle")
      .def(py::init([](uintptr_t from, uintptr_t to, int64_t rows, int64_t cols, int repeat) {
        return Swizzle{at(from), at(to), rows, cols, repeat};
      }));
  py::class_<RowComparison>(module, "RowComparison")
      .def(py::init([](uintptr_t values, DType values_dtype, uintptr_t snapshot, DType dtype,
                       int64_t rows, int64_t cols, int piece_cols, uintptr_t squares) {
        return RowComparison{at(values), values_dtype, at(snapshot), dtype,
                             rows,       cols,         piece_cols,   at<float>(squares)};
      }));
  py::class_<SnapshotUpdate>(module, "SnapshotUpdate")
      .def(py::init([](uintptr_t values, DType values_dtype, uintptr_t snapshot, DType dtype,
                       int64_t nbytes, uintptr_t changed) {
        return SnapshotUpdate{at(values), values_dtype, at(snapshot), dtype, nbytes, at(changed)};
      }));
  py::class_<FindChanges>(module, "FindChanges")
      .def(py::init([](uintptr_t spans, int64_t count, uintptr_t findings, bool is_full) {
        return FindChanges{at<Comparison>(spans), count, at<Finding>(findings), is_full};
      }));
  py::class_<JoinRecords>(module, "JoinRecords").def(py::init([](uintptr_t moves, int64_t count) {
    return JoinRecords{at<Move>(moves), count};
  }));
  py::class_<ApplyChanges>(module, "ApplyChanges")
      .def(py::init([](uintptr_t spans, int64_t count, uintptr_t windows, uintptr_t outcomes) {
        return ApplyChanges{at<Delivery>(spans), count, at<Window>(windows), at<Outcome>(outcomes)};
      }));
}

}  // namespace
}  // namespace fp8comm

PYBIND11_MODULE(_C, module) {
  using namespace fp8comm;
  bind_enums(module);
  bind_operands(module);
  bind_jobs(module);
  py::class_<Codec>(module, "Codec")
      .def(py::init<Element, Rule, int, int, bool, bool, bool, DType, DType>(), "element"_a,
           "rule"_a, "block_rows"_a, "block_cols"_a, "pow2"_a, "floor_scale"_a, "zero_nonfinite"_a,
           "dtype"_a, "wire_dtype"_a);
  py::class_<Table>(module, "Table")
      .def(py::init(&make_table), "codec"_a, "segments"_a, "peers"_a, "homes"_a = py::tuple(),
           "peer_stride"_a = 1, "max_sms"_a = 0, "base_shift"_a = 0, "flags_index"_a = 0);

  bind_cpu(module.def_submodule("cpu"));
  bind_signals(module);
  module.attr("cuda") = py::none();
  if (bind_cuda) bind_cuda(module.def_submodule("cuda"));
}
