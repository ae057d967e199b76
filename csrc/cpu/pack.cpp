// amax and pack.
#include <cstring>

#include "cpu/worker.h"

namespace fp8comm::cpu {

uint32_t Worker::amax(const Matrix& matrix, const Peer& peer, const Region& region) {
  const Patch patch = matrix.padded(region);
  const Values values = load_source(matrix, peer, patch);
  const uint32_t largest = loops_.measure(values, patch.size, matrix.shift(), granule_amax_);
  if (largest < kInfBits) return largest;
  const Values finite = without_nonfinite(values, patch.size);
  return loops_.measure(finite, patch.size, matrix.shift(), granule_amax_);
}

uint32_t Worker::pack(const Matrix& matrix, const Peer& peer, const Region& group) {
  if (codec_.rule == Rule::kNone) {
    pack_exact(matrix, peer, matrix.padded(group));
    return 0;
  }
  const Tiling patches = matrix.patches(group);
  const int64_t num_patches = patches.size(), first_block = matrix.first_block(group);
  const int num_blocks = matrix.count_blocks(group);
  std::fill_n(block_amax_, num_blocks, 0);
  uint32_t group_amax = 0;
  bool nonfinite = false;
  Values values{};

  for (int64_t i = 0; i < num_patches; ++i) {
    const Patch patch = matrix.padded(patches[i]);
    const int64_t block = matrix.first_block(patch) - first_block;
    values = load_source(matrix, peer, patch);
    uint32_t largest = loops_.measure(values, patch.size, matrix.shift(), granule_amax_);
    if (largest >= kInfBits) {
      if (!nonfinite) std::fill_n(block_worst_, num_blocks, 0);
      met_nonfinite_ = nonfinite = true;
      matrix.gather(patch, granule_amax_, block_worst_ + block);
      const Values finite = without_nonfinite(values, patch.size);
      largest = loops_.measure(finite, patch.size, matrix.shift(), granule_amax_);
    }
    matrix.gather(patch, granule_amax_, block_amax_ + block);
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

// The values that get quantized. With a key or a residual they are always in `values_`.
Values Worker::load_source(const Matrix& matrix, const Peer& peer, const Patch& patch) {
  if (table_.addends.size() == 1 && !operands_.residual && !operands_.key &&
      matrix.is_dense(patch)) {
    return plain_at(matrix, peer, patch);
  }
  stage_plain(matrix, peer, patch, values_);
  if (operands_.residual) {
    const DType dtype = operands_.residual_dtype;
    matrix.for_each_row(patch, [&](int64_t offset, int position) {
      const int64_t index = (offset + peer.tensor_offset) / item_size(codec_.dtype);
      const Values residual = {operands_.residual + index * item_size(dtype), dtype};
      loops_.accumulate(residual, patch.cols, *operands_.gain, values_ + position);
    });
  }
  return floats(values_);
}

void Worker::stage_plain(const Matrix& matrix, const Peer& peer, const Patch& patch, float* out) {
  if (patch.is_padded()) std::fill_n(out, patch.size, 0.0f);
  const uint8_t* first = plain(matrix, peer, table_.addends[0]);
  matrix.for_each_row(patch, [&](int64_t offset, int position) {
    loops_.widen({first + offset, codec_.dtype}, patch.cols, out + position);
    for (size_t i = 1; i < table_.addends.size(); ++i) {
      const Values term = {plain(matrix, peer, table_.addends[i]) + offset, codec_.dtype};
      loops_.accumulate(term, patch.cols, 1.0f, out + position);
    }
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
  const bool as_is = table_.addends.size() == 1 && codec_.dtype == codec_.wire_dtype &&
                     (!codec_.zero_nonfinite || codec_.dtype == DType::kBytes);
  if (as_is) {
    const uint8_t* tensor = plain(matrix, peer, table_.addends[0]);
    const int size = item_size(codec_.dtype);
    matrix.for_each_row(patch, [&](int64_t offset, int position) {
      memmove(wire + position * size, tensor + offset, patch.cols * size);
    });
    return;
  }
  const int count = patch.rows * patch.cols;
  stage_plain(matrix, peer, patch, values_);
  if (codec_.zero_nonfinite) loops_.zero_nonfinite(values_, count, values_);
  loops_.narrow(values_, count, codec_.wire_dtype, wire);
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
  if (nonfinite && !codec_.zero_nonfinite && !is_fp8(codec_.element)) {
    const uint32_t nan = nan_scale(codec_.rule);
    for (int i = 0; i < count; ++i) {
      if (block_worst_[i] >= kInfBits) memcpy(stored + i * scale_size(), &nan, scale_size());
    }
  }
  if (operands_.residual) loops_.read_scales(rule, stored, count, dec_[0]);
}

void Worker::encode(const Matrix& matrix, const Peer& peer, const Patch& patch, Values values,
                    Factors enc, bool nonfinite) {
  if (nonfinite) values = without_nonfinite(values, patch.size);
  if (operands_.key) {
    if (patch.is_padded()) std::fill_n(spare_, patch.size, 0.0f);
    matrix.for_each_row(patch, [&](int64_t offset, int position) {
      const int64_t index = (offset + peer.tensor_offset) / item_size(codec_.dtype);
      loops_.roll_dice(*operands_.key, index, patch.cols, spare_ + position);
    });
    loops_.snap(codec_.element, nonfinite ? finite_ : values_, patch.size, enc, spare_);
    static constexpr float kOne = 1.0f;
    values = floats(spare_);
    enc = {&kOne, Factors::kShared};
  }

  uint8_t* payload = codes_at(matrix, peer, patch);
  uint8_t* codes = patch.is_padded() ? codes_ : payload;
  loops_.encode(codec_.element, values, patch.size, matrix.group_stride(), enc, codes);
  if (nonfinite && !codec_.zero_nonfinite && is_fp8(codec_.element)) {
    for (int i = 0; i < patch.size; ++i) codes[i] = is_finite(values_[i]) ? codes[i] : kFp8Nan;
  }
  if (patch.is_padded()) {
    const int64_t row_bytes = matrix.code_bytes(patch.cols);
    for (int row = 0; row < patch.rows; ++row) {
      memcpy(payload + row * row_bytes, codes + matrix.code_bytes(row * patch.pitch), row_bytes);
    }
  }
}

// Follows `encode`, which left the codes of a padded patch in `codes_`.
void Worker::feed_back(const Matrix& matrix, const Peer& peer, const Patch& patch, Factors dec) {
  const uint8_t* codes = patch.is_padded() ? codes_ : codes_at(matrix, peer, patch);
  const DType dtype = operands_.residual_dtype;
  loops_.decode(codec_.element, codes, patch.size, dec, DType::kFloat32, bytes(spare_));
  loops_.keep_loss(values_, patch.size, dtype, spare_);
  matrix.for_each_row(patch, [&](int64_t offset, int position) {
    const int64_t index = (offset + peer.tensor_offset) / item_size(codec_.dtype);
    loops_.narrow(spare_ + position, patch.cols, dtype,
                  operands_.residual + index * item_size(dtype));
  });
}

}  // namespace fp8comm::cpu
