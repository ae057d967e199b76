// What a kernel launch works on, for host and device. Mirrors fp8comm/kernels/table.py, which
// documents the fields; fp8comm/kernels/reference.py defines what each kernel does with them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace fp8comm {

enum class Kernel { kAmax, kPack, kUnpack, kReduce };
enum class DType { kFloat32, kFloat16, kBFloat16, kBytes };
enum class Element { kE4M3, kE5M2, kE2M1, kInt8, kExact, kInt2, kInt4, kInt6, kCubic };
enum class Rule { kFloat, kMx, kNv, kNone, kHadamard, kBf16 };

constexpr int kWhole = 0;     // As a block's extent: all rows, or all columns.
constexpr int64_t kOwn = -1;  // As a peer's packed offset: read from the plain tensor.

struct Codec {
  Element element;
  Rule rule;
  int block_rows;
  int block_cols;
  bool pow2;
  bool floor_scale;
  bool zero_nonfinite;
  DType dtype;
  DType wire_dtype;
};

// Offsets and strides are in bytes. Only amax slots and float32 scales are sure to be aligned.
struct Segment {
  int64_t rows;
  int64_t cols;
  int64_t rows_per_run;  // Divides `rows`.
  int64_t run_stride;
  int64_t tensor_offset;
  int64_t data_offset;
  int64_t scale_offset;
  int64_t amax_offset;
  int64_t sum_offset;
};

struct Peer {
  int64_t tensor_offset;
  int64_t packed_offset;
};

struct Home {
  int64_t tensor;
  int64_t offset;
  int64_t peer_stride;
};

// Neither of the first two lists is empty.
struct Table {
  Codec codec;
  std::vector<Segment> segments;
  std::vector<Peer> peers;
  std::vector<Home> homes;  // One for each segment, or none.
  int64_t peer_stride = 1;
  int max_sms = 0;
  int base_shift = 0;
  int flags_index = 0;
};

struct Buffers {
  uint8_t* tensor = nullptr;  // Written by unpack, read by the others.
  uint8_t* data = nullptr;
  uint8_t* scales = nullptr;
  uint8_t* amax = nullptr;

  // For amax and pack; each may be null.
  const float* scale = nullptr;
  float* seen_amax = nullptr;
  const uint64_t* key = nullptr;
  uint8_t* residual = nullptr;
  DType residual_dtype = DType::kFloat32;
  const float* gain = nullptr;
  int32_t* overflowed = nullptr;

  // For reduce.
  uint8_t* sum = nullptr;
  DType sum_dtype = DType::kFloat32;
  float factor = 1.0f;
  float divisor = 1.0f;
};

struct Operands : Buffers {
  // For a table with homes, how far each of the plain tensors lies from `tensor`.
  std::vector<int64_t> tensor_shifts;
  // If each peer has a message of its own, how far each lies above `data`, `scales` and `amax`.
  std::vector<int64_t> peer_shifts;

  // The table's peers, as they lie in these buffers.
  std::vector<Peer> locate(std::vector<Peer> peers) const {
    for (size_t i = 0; i < peer_shifts.size(); ++i) {
      if (peers[i].packed_offset != kOwn) peers[i].packed_offset += peer_shifts[i];
    }
    return peers;
  }
};

}  // namespace fp8comm
