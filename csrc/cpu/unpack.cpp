// unpack and reduce.
#include <cstring>

#include "cpu/worker.h"

namespace fp8comm::cpu {

void Worker::unpack(const Matrix& matrix, const Peer& peer, const Region& region) {
  const Patch patch = matrix.padded(region);
  if (codec_.rule == Rule::kNone) return unpack_exact(matrix, peer, patch);
  const uint8_t* codes = load_codes(matrix, peer, patch);
  const Factors dec = load_factors(matrix, peer, patch);
  uint8_t* tensor = operands_.tensor + peer.tensor_offset;
  if (matrix.is_dense(patch)) {
    uint8_t* out = tensor + matrix.tensor_offset(patch);
    return loops_.decode(codec_.element, codes, patch.size, dec, codec_.dtype, out);
  }
  loops_.decode(codec_.element, codes, patch.size, dec, codec_.dtype, bytes(values_));
  const int size = item_size(codec_.dtype);
  matrix.for_each_row(patch, [&](int64_t offset, int position) {
    memcpy(tensor + offset, bytes(values_) + position * size, patch.cols * size);
  });
}

void Worker::reduce(const Matrix& matrix, const Region& region) {
  const Patch patch = matrix.padded(region);
  const int count = patch.rows * patch.pitch;
  for (const Peer& peer : table_.peers) {
    const bool first = &peer == table_.peers.data();
    if (peer.packed_offset == kOwn) {
      add_own(matrix, peer, patch, first);
    } else if (codec_.rule == Rule::kNone) {
      const Values term = {wire_at(matrix, peer, patch), codec_.wire_dtype};
      first ? loops_.widen(term, count, values_) : loops_.accumulate(term, count, 1.0f, values_);
    } else {
      const uint8_t* codes = load_codes(matrix, peer, patch);
      const Factors dec = load_factors(matrix, peer, patch);
      first ? loops_.decode(codec_.element, codes, patch.size, dec, DType::kFloat32, bytes(values_))
            : loops_.decode_add(codec_.element, codes, patch.size, dec, values_);
    }
  }
  if (operands_.factor != 1.0f || operands_.divisor != 1.0f) {
    loops_.rescale(values_, count, operands_.factor, operands_.divisor);
  }

  const DType dtype = operands_.sum_dtype;
  const int size = item_size(dtype);
  uint8_t* out = operands_.sum + matrix.segment.sum_offset + matrix.position(patch) * size;
  if (patch.pitch == patch.cols) return loops_.narrow(values_, count, dtype, out);
  for (int row = 0; row < patch.rows; ++row) {
    loops_.narrow(values_ + row * patch.pitch, patch.cols, dtype, out + row * patch.cols * size);
  }
}

void Worker::add_own(const Matrix& matrix, const Peer& peer, const Patch& patch, bool first) {
  if (!first && !codec_.zero_nonfinite) {
    // `load_source` would stage into the sum.
    if (table_.addends.size() == 1 && matrix.is_dense(patch)) {
      const int64_t offset = matrix.tensor_offset(patch) + peer.tensor_offset + table_.addends[0];
      loops_.accumulate({operands_.tensor + offset, codec_.dtype}, patch.size, 1.0f, values_);
      return;
    }
  }
  float* term = first ? values_ : spare_;
  stage_plain(matrix, peer, patch, term);
  if (codec_.zero_nonfinite) loops_.zero_nonfinite(term, patch.size, term);
  if (!first) loops_.accumulate(floats(term), patch.size, 1.0f, values_);
}

void Worker::unpack_exact(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  const uint8_t* wire = wire_at(matrix, peer, patch);
  uint8_t* tensor = operands_.tensor + peer.tensor_offset;
  if (codec_.dtype == codec_.wire_dtype) {
    const int size = item_size(codec_.dtype);
    matrix.for_each_row(patch, [&](int64_t offset, int position) {
      memmove(tensor + offset, wire + position * size, patch.cols * size);
    });
    return;
  }
  const int count = patch.rows * patch.cols;
  loops_.widen({wire, codec_.wire_dtype}, count, values_);
  loops_.clamp_finite(values_, count, largest_finite(codec_.dtype));
  matrix.for_each_row(patch, [&](int64_t offset, int position) {
    loops_.narrow(values_ + position, patch.cols, codec_.dtype, tensor + offset);
  });
}

ScaleRule Worker::scale_rule(const Matrix& matrix, const Peer& peer) const {
  ScaleRule rule = {codec_, {}, operands_.key != nullptr};
  if (codec_.rule == Rule::kNv) rule.tensor = nv_tensor_scale(tensor_amax(matrix, peer));
  return rule;
}

Factors Worker::load_factors(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  const uint8_t* stored = scales_at(matrix, peer, patch);
  loops_.read_scales(scale_rule(matrix, peer), stored, matrix.count_blocks(patch), dec_);
  return matrix.spread(patch, dec_, spread_);
}

const uint8_t* Worker::load_codes(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  const uint8_t* payload = codes_at(matrix, peer, patch);
  if (!patch.is_padded()) return payload;
  std::fill_n(codes_, patch.size, 0);
  const int64_t row_bytes = matrix.code_bytes(patch.cols);
  for (int row = 0; row < patch.rows; ++row) {
    memcpy(codes_ + matrix.code_bytes(row * patch.pitch), payload + row * row_bytes, row_bytes);
  }
  return codes_;
}

}  // namespace fp8comm::cpu
