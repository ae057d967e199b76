// amax and pack.
#include <cstring>

#include "cpu/worker.h"

namespace fp8comm::cpu {

uint32_t Worker::amax(const Matrix& matrix, const Peer& peer, Region strip) {
  uint32_t largest = 0;
  if (reads_in_place() && strip.rows == 1 && strip.cols >= kPatchSize) {
    const int64_t count = strip.cols & -kPatchSize;
    const uint32_t found = loops_.find_largest(plain_at(matrix, peer, strip), count);
    if (found < kInfBits) {
      largest = found;
      strip = {strip.row, strip.col + count, 1, strip.cols - count};
    }
  }
  // What is left may be ragged, not in place, or hold NaN and Inf.
  const Tiling patches = matrix.patches(strip);
  for (int64_t i = 0; i < patches.size(); ++i) {
    const Patch patch = matrix.padded(patches[i]);
    const Values values = load_source(matrix, peer, patch);
    uint32_t found = loops_.measure(values, patch.size, matrix.shift(), granule_amax_);
    if (found >= kInfBits) {
      const Values finite = without_nonfinite(values, patch.size);
      found = loops_.measure(finite, patch.size, matrix.shift(), granule_amax_);
    }
    largest = std::max(largest, found);
  }
  return largest;
}

uint32_t Worker::pack(const Matrix& matrix, const Peer& peer, const Region& group) {
  if (codec_.rule == Rule::kNone || is_rotated()) {
    const Patch patch = matrix.padded(group);
    is_rotated() ? pack_rotated(matrix, peer, patch) : pack_exact(matrix, peer, patch);
    return 0;
  }
  const Tiling patches = matrix.patches(group);
  const int64_t num_patches = patches.size(), first_block = matrix.first_block(group);
  const int num_blocks = matrix.count_blocks(group);
  const bool gathers = !matrix.granule_is_block();
  uint32_t* granules = gathers ? granule_amax_ : block_amax_;
  if (gathers) std::fill_n(block_amax_, num_blocks, 0);
  uint32_t group_amax = 0;
  bool nonfinite = false;
  Values values{};

  for (int64_t i = 0; i < num_patches; ++i) {
    const Patch patch = matrix.padded(patches[i]);
    const int64_t block = matrix.first_block(patch) - first_block;
    values = load_source(matrix, peer, patch);
    uint32_t largest = loops_.measure(values, patch.size, matrix.shift(), granules);
    if (largest >= kInfBits) {
      if (!nonfinite) std::fill_n(block_worst_, num_blocks, 0);
      met_nonfinite_ = nonfinite = true;
      matrix.gather(loops_, patch, granules, block_worst_ + block);
      const Values finite = without_nonfinite(values, patch.size);
      largest = loops_.measure(finite, patch.size, matrix.shift(), granules);
    }
    if (gathers) matrix.gather(loops_, patch, granules, block_amax_ + block);
    group_amax = std::max(group_amax, largest);
  }

  write_scales(matrix, peer, group, nonfinite);

  for (int64_t i = 0; i < num_patches; ++i) {
    const Patch patch = matrix.padded(patches[i]);
    const int64_t block = matrix.first_block(patch) - first_block;
    if (num_patches > 1) values = load_source(matrix, peer, patch);
    encode(matrix, peer, patch, values, matrix.spread(patch, enc_ + block, spread_[0]), nonfinite);
    if (operands_.residual) {
      feed_back(matrix, peer, patch, matrix.spread(patch, dec_[0] + block, spread_[0]));
    }
  }
  return group_amax;
}

// The values that get quantized. With a key, a base or a residual they are always in `values_`.
Values Worker::load_source(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  if (reads_in_place() && !operands_.key && matrix.is_contiguous(patch)) {
    const Values values = plain_at(matrix, peer, patch);
    if (!patch.is_padded()) return values;
    pad(patch, bits(values.dtype), values.bytes, staged_);
    return {bytes(staged_), values.dtype};
  }
  float* dense = patch.is_padded() ? staged_ : values_;
  if (table_.base_shift == 0) {
    stage_plain(matrix, peer, patch, dense);
  } else {
    stage_differences(matrix, peer, patch, dense);
  }
  if (operands_.residual) {
    const DType dtype = operands_.residual_dtype;
    matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
      const int64_t index = (offset + peer.tensor_offset) / item_size(codec_.dtype);
      const Values residual = {operands_.residual + index * item_size(dtype), dtype};
      loops_.accumulate(residual, count, *operands_.gain, dense + position);
    });
  }
  if (patch.is_padded()) pad(patch, 32, dense, values_);
  return floats(values_);
}

// These two leave out the padding.
void Worker::stage_plain(const Matrix& matrix, const Peer& peer, const Patch& patch, float* out) {
  const uint8_t* tensor = plain(matrix, peer);
  matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
    loops_.widen({tensor + offset, codec_.dtype}, count, out + position);
  });
}

void Worker::stage_differences(const Matrix& matrix, const Peer& peer, const Patch& patch,
                               float* out) {
  if (is_unchanged(matrix)) return std::fill(out, out + patch.count(), 0.0f);
  const uint8_t *tensor = plain(matrix, peer), *before = base(matrix, peer);
  matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
    loops_.subtract({tensor + offset, codec_.dtype}, before + offset, count, out + position);
  });
}

// Leaves the values as they were in `values_`.
Values Worker::without_nonfinite(Values values, int count) {
  if (values.bytes != bytes(values_)) loops_.widen(values, count, values_);
  loops_.zero_nonfinite(values_, count, finite_);
  return floats(finite_);
}

void Worker::pack_exact(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  uint8_t* wire = wire_at(matrix, peer, patch);
  const bool as_is = codec_.dtype == codec_.wire_dtype &&
                     (!codec_.zero_nonfinite || codec_.dtype == DType::kBytes);
  if (as_is) {
    const uint8_t* tensor = plain(matrix, peer);
    const int size = item_size(codec_.dtype);
    matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
      memmove(wire + position * size, tensor + offset, count * size);
    });
    return;
  }
  const int count = patch.count();
  stage_plain(matrix, peer, patch, values_);
  if (codec_.zero_nonfinite) loops_.zero_nonfinite(values_, count, values_);
  loops_.narrow(values_, count, codec_.wire_dtype, wire);
}

// A short block's padding has codes too, so these are always written in place.
void Worker::pack_rotated(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  uint8_t* scales = scales_at(matrix, peer, patch);
  const auto encode = [&](Values values, uint32_t* amax) {
    uint8_t* codes = codes_at(matrix, peer, patch);
    return loops_.encode_rotated(codec_.element, values, patch.size, codes, scales, amax);
  };
  const Values values = load_source(matrix, peer, patch);
  if (encode(values, block_worst_) >= kInfBits) {
    met_nonfinite_ = true;
    encode(without_nonfinite(values, patch.size), block_amax_);
    for (int i = 0; i < patch.size / kRotatedBlock && !codec_.zero_nonfinite; ++i) {
      if (block_worst_[i] >= kInfBits) memcpy(scales + 2 * i, &kRotatedNanScale, 2);
    }
  }
  if (operands_.residual) {
    decode(matrix, peer, patch, DType::kFloat32, bytes(spare_));
    keep_residual(matrix, peer, patch);
  }
}

// From `block_amax_`. Also fills `enc_`, and for error feedback `dec_`.
void Worker::write_scales(const Matrix& matrix, const Peer& peer, const Region& group,
                          bool nonfinite) {
  uint8_t* stored = scales_at(matrix, peer, group);
  if (codec_.block_rows == kWhole) {
    const Scale scale = operands_.scale
                            ? static_scale(*operands_.scale)
                            : float_scale(codec_.element, tensor_amax(matrix, peer), codec_.pow2);
    enc_[0] = scale.enc;
    dec_[0][0] = scale.dec;
    if (group.row == 0 && group.col == 0) memcpy(stored, &scale.stored, sizeof scale.stored);
    return;
  }
  const ScaleRule rule = scale_rule(matrix, peer);
  const int count = matrix.count_blocks(group);
  loops_.choose_scales(rule, block_amax_, count, stored, enc_);
  clear_padding(matrix, enc_, count);
  if (nonfinite && !codec_.zero_nonfinite && !is_fp8(codec_.element)) {
    const uint32_t nan = nan_scale(codec_.rule);
    for (int i = 0; i < count; ++i) {
      if (block_worst_[i] >= kInfBits) memcpy(stored + i * scale_size(), &nan, scale_size());
    }
  }
  if (operands_.residual) {
    loops_.read_scales(rule, stored, count, dec_[0]);
    clear_padding(matrix, dec_[0], count);
  }
}

void Worker::encode(const Matrix& matrix, const Peer& peer, const Patch& patch, Values values,
                    Factors enc, bool nonfinite) {
  if (nonfinite) values = without_nonfinite(values, patch.size);
  if (operands_.key) {
    float* dice = patch.is_padded() ? staged_ : spare_;
    matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
      const int64_t index = (offset + peer.tensor_offset) / item_size(codec_.dtype);
      loops_.roll_dice(*operands_.key, index, count, dice + position);
    });
    if (patch.is_padded()) pad(patch, 32, dice, spare_);
    loops_.snap(codec_.element, nonfinite ? finite_ : values_, patch.size, enc, spare_);
    values = floats(spare_);
    static constexpr float kOne = 1.0f;
    enc = {&kOne, Factors::kShared};
  }

  uint8_t* payload = codes_at(matrix, peer, patch);
  uint8_t* codes = patch.is_padded() ? codes_[0] : payload;
  const int ahead = patch.is_padded() ? 0 : matrix.group_stride();
  loops_.encode(codec_.element, values, patch.size, ahead, enc, codes);
  if (nonfinite && !codec_.zero_nonfinite && is_fp8(codec_.element)) {
    for (int i = 0; i < patch.size; ++i) codes[i] = is_finite(values_[i]) ? codes[i] : kFp8Nan;
  }
  if (patch.is_padded()) unpad(patch, code_bits(codec_.element), codes, payload);
}

// Follows `encode`, which left the codes of a padded patch in `codes_`.
void Worker::feed_back(const Matrix& matrix, const Peer& peer, const Patch& patch, Factors dec) {
  const uint8_t* codes = patch.is_padded() ? codes_[0] : codes_at(matrix, peer, patch);
  loops_.decode(codec_.element, codes, patch.size, dec, DType::kFloat32, bytes(spare_));
  keep_residual(matrix, peer, patch);
}

// What the decoded values in `spare_` miss of `values_`.
void Worker::keep_residual(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  const DType dtype = operands_.residual_dtype;
  loops_.keep_loss(values_, patch.size, dtype, spare_);
  if (patch.is_padded()) unpad(patch, 32, spare_, staged_);
  const float* lost = patch.is_padded() ? staged_ : spare_;
  matrix.for_each_run(patch, [&](int64_t offset, int position, int count) {
    const int64_t index = (offset + peer.tensor_offset) / item_size(codec_.dtype);
    loops_.narrow(lost + position, count, dtype, operands_.residual + index * item_size(dtype));
  });
}

}  // namespace fp8comm::cpu
