// unpack and reduce.
#include <cstring>

#include "cpu/worker.h"

namespace fp8comm::cpu {

void Worker::unpack(const Matrix& matrix, const Peer& peer, const Region& region) {
  const Patch patch = matrix.padded(region);
  uint8_t *tensor = plain(matrix, peer), *kept = base(matrix, peer);
  const int size = item_size(codec_.dtype);
  if (codec_.rule == Rule::kNone) {
    unpack_exact(matrix, peer, patch);
    if (kept == nullptr) return;
    return matrix.for_each_run(patch, [&](int64_t offset, int, int count) {
      memcpy(kept + offset, tensor + offset, count * size);
    });
  }
  // Each step writes to the tensor if no other must follow.
  const bool is_direct = matrix.is_contiguous(patch) && kept == nullptr;
  uint8_t* dense = is_direct ? tensor + matrix.tensor_offset(patch) : bytes(staged_);
  uint8_t* decoded = patch.is_padded() ? bytes(values_) : dense;
  decode(matrix, peer, patch, codec_.dtype, decoded);
  if (patch.is_padded()) unpad(patch, bits(codec_.dtype), decoded, dense);
  if (is_direct) return;
  matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
    const uint8_t* run = dense + position * size;
    if (kept == nullptr) {
      memcpy(tensor + offset, run, count * size);
    } else {
      loops_.add_to_base({run, codec_.dtype}, count, kept + offset, tensor + offset);
    }
  });
}

// With the patch's padding.
void Worker::decode(const Matrix& matrix, const Peer& peer, const Patch& patch, DType dtype,
                    uint8_t* out) {
  if (is_rotated()) {
    return loops_.decode_rotated(codec_.element, codes_at(matrix, peer, patch),
                                 scales_at(matrix, peer, patch), patch.size, dtype, out);
  }
  const uint8_t* codes = load_codes(matrix, peer, patch, 0);
  loops_.decode(codec_.element, codes, patch.size, load_factors(matrix, peer, patch, 0), dtype,
                out);
}

void Worker::reduce(const Matrix& matrix, const Region& region) {
  const Patch patch = matrix.padded(region);
  Sum sum;
  bool spare_is_taken = false;
  for (const Peer& peer : table_.peers) {
    const bool is_plain = peer.packed_offset == kOwn || codec_.rule == Rule::kNone;
    if (sum.num_terms == kMaxTerms || (is_plain && spare_is_taken)) {
      loops_.add_up(codec_.element, sum, patch.size, DType::kFloat32, bytes(values_));
      sum.terms[0] = {floats(values_), {}};
      sum.num_terms = 1;
      spare_is_taken = false;
    }
    const Term term = load_term(matrix, peer, patch, sum.num_terms);
    spare_is_taken |= term.values.bytes == bytes(spare_);
    sum.terms[sum.num_terms++] = term;
  }
  sum.factor = operands_.factor;
  sum.divisor = operands_.divisor;

  const DType dtype = operands_.sum_dtype;
  const int size = item_size(dtype);
  uint8_t* out = operands_.sum + matrix.segment.sum_offset + matrix.position(patch) * size;
  if (!patch.is_padded()) return loops_.add_up(codec_.element, sum, patch.size, dtype, out);
  loops_.add_up(codec_.element, sum, patch.size, dtype, bytes(finite_));
  unpad(patch, bits(dtype), finite_, out);
}

// What cannot be read where it lies is staged in `spare_`, `codes_[slot]` or `decoded_[slot]`.
Term Worker::load_term(const Matrix& matrix, const Peer& peer, const Patch& patch, int slot) {
  Values values;
  if (peer.packed_offset == kOwn) {
    if (!codec_.zero_nonfinite && matrix.is_contiguous(patch)) {
      values = plain_at(matrix, peer, patch);
    } else {
      float* dense = patch.is_padded() ? staged_ : spare_;
      stage_plain(matrix, peer, patch, dense);
      if (codec_.zero_nonfinite) loops_.zero_nonfinite(dense, patch.count(), dense);
      values = floats(dense);
    }
  } else if (codec_.rule == Rule::kNone) {
    values = {wire_at(matrix, peer, patch), codec_.wire_dtype};
  } else if (is_rotated()) {
    decode(matrix, peer, patch, DType::kFloat32, bytes(decoded_[slot]));
    return {floats(decoded_[slot]), {}};
  } else {
    const Values codes = {load_codes(matrix, peer, patch, slot), DType::kBytes};
    return {codes, load_factors(matrix, peer, patch, slot)};
  }
  if (!patch.is_padded()) return {values, {}};
  pad(patch, bits(values.dtype), values.bytes, spare_);
  return {{bytes(spare_), values.dtype}, {}};
}

void Worker::unpack_exact(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  const uint8_t* wire = wire_at(matrix, peer, patch);
  uint8_t* tensor = plain(matrix, peer);
  if (codec_.dtype == codec_.wire_dtype) {
    const int size = item_size(codec_.dtype);
    matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
      memmove(tensor + offset, wire + position * size, count * size);
    });
    return;
  }
  loops_.widen({wire, codec_.wire_dtype}, patch.count(), values_);
  loops_.clamp_finite(values_, patch.count(), largest_finite(codec_.dtype));
  matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
    loops_.narrow(values_ + position, count, codec_.dtype, tensor + offset);
  });
}

ScaleRule Worker::scale_rule(const Matrix& matrix, const Peer& peer) const {
  ScaleRule rule = {codec_, {}, operands_.key != nullptr};
  if (codec_.rule == Rule::kNv) rule.tensor = nv_tensor_scale(tensor_amax(matrix, peer));
  return rule;
}

// These two last until the same `slot` is loaded again.
Factors Worker::load_factors(const Matrix& matrix, const Peer& peer, const Patch& patch, int slot) {
  const uint8_t* stored = scales_at(matrix, peer, patch);
  const int count = matrix.count_blocks(patch);
  loops_.read_scales(scale_rule(matrix, peer), stored, count, dec_[slot]);
  clear_padding(matrix, dec_[slot], count);
  return matrix.spread(patch, dec_[slot], spread_[slot]);
}

const uint8_t* Worker::load_codes(const Matrix& matrix, const Peer& peer, const Patch& patch,
                                  int slot) {
  const uint8_t* payload = codes_at(matrix, peer, patch);
  if (!patch.is_padded()) return payload;
  pad(patch, code_bits(codec_.element), payload, codes_[slot]);
  return codes_[slot];
}

}  // namespace fp8comm::cpu
