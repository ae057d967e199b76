// unpack and reduce.
#include <cstring>

#include "cpu/worker.h"

namespace fp8comm::cpu {

void Worker::unpack(const Matrix& matrix, const Peer& peer, const Region& region) {
  const Patch patch = matrix.padded(region);
  if (codec_.rule == Rule::kNone) return unpack_exact(matrix, peer, patch);
  const uint8_t* codes = load_codes(matrix, peer, patch);
  const Factors dec = load_factors(matrix, peer, patch, 0);
  uint8_t* tensor = plain(matrix, peer);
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
  Sum sum;
  bool scratch_is_taken = false;
  for (const Peer& peer : table_.peers) {
    if (sum.num_terms == kMaxTerms || scratch_is_taken) {
      loops_.add_up(codec_.element, sum, patch.size, DType::kFloat32, bytes(values_));
      sum.terms[0] = {floats(values_), {}};
      sum.num_terms = 1;
    }
    const Term term = load_term(matrix, peer, patch, sum.num_terms);
    scratch_is_taken = term.values.bytes == bytes(spare_) || term.values.bytes == codes_;
    sum.terms[sum.num_terms++] = term;
  }
  sum.factor = operands_.factor;
  sum.divisor = operands_.divisor;

  const DType dtype = operands_.sum_dtype;
  const int size = item_size(dtype);
  uint8_t* out = operands_.sum + matrix.segment.sum_offset + matrix.position(patch) * size;
  if (!patch.is_padded()) return loops_.add_up(codec_.element, sum, patch.size, dtype, out);
  loops_.add_up(codec_.element, sum, patch.size, dtype, bytes(finite_));
  for (int row = 0; row < patch.rows; ++row) {
    memcpy(out + row * patch.cols * size, bytes(finite_) + row * patch.pitch * size,
           patch.cols * size);
  }
}

// What cannot be read where it lies is staged in `spare_` or `codes_`.
Term Worker::load_term(const Matrix& matrix, const Peer& peer, const Patch& patch, int slot) {
  if (peer.packed_offset == kOwn) {
    if (table_.addends.size() == 1 && !codec_.zero_nonfinite && matrix.is_dense(patch)) {
      return {plain_at(matrix, peer, patch), {}};
    }
    stage_plain(matrix, peer, patch, spare_);
    if (codec_.zero_nonfinite) loops_.zero_nonfinite(spare_, patch.size, spare_);
    return {floats(spare_), {}};
  }
  if (codec_.rule != Rule::kNone) {
    return {{load_codes(matrix, peer, patch), DType::kBytes},
            load_factors(matrix, peer, patch, slot)};
  }
  const Values wire = {wire_at(matrix, peer, patch), codec_.wire_dtype};
  if (!patch.is_padded()) return {wire, {}};
  std::fill_n(spare_, patch.size, 0.0f);
  loops_.widen(wire, patch.rows * patch.cols, spare_);
  return {floats(spare_), {}};
}

void Worker::unpack_exact(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  const uint8_t* wire = wire_at(matrix, peer, patch);
  uint8_t* tensor = plain(matrix, peer);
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

// They last until the same `slot` is loaded again.
Factors Worker::load_factors(const Matrix& matrix, const Peer& peer, const Patch& patch, int slot) {
  const uint8_t* stored = scales_at(matrix, peer, patch);
  loops_.read_scales(scale_rule(matrix, peer), stored, matrix.count_blocks(patch), dec_[slot]);
  return matrix.spread(patch, dec_[slot], spread_[slot]);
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
