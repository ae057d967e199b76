// One thread's share of a launch. A patch that is dense in its buffer is worked on in place; any
// other (ragged, scattered, or a difference) is staged in scratch memory first.
#pragma once

#include "cpu/matrix.h"

namespace fp8comm::cpu {

class Worker {
 public:
  Worker(const Loops& loops, const Table& table, const Operands& operands)
      : loops_(loops), table_(table), codec_(table.codec), operands_(operands) {}

  // These two return the bits of the largest finite magnitude that they met.
  uint32_t amax(const Matrix& matrix, const Peer& peer, Region strip);
  uint32_t pack(const Matrix& matrix, const Peer& peer, const Region& block_group);
  void unpack(const Matrix& matrix, const Peer& peer, const Region& patch);
  void reduce(const Matrix& matrix, const Region& patch);

  bool met_nonfinite() const { return met_nonfinite_; }

 private:
  // Room after a patch's factors: for its padding's, and for `fine_factors_at` to load a vector.
  static constexpr int kSlack = 2 * kStep;

  // A patch's rows, in bytes.
  struct RowBytes {
    RowBytes(const Patch& patch, int bits)
        : count(patch.rows),
          width(ceil_div(patch.cols * bits, 8)),
          pitch(ceil_div(patch.pitch * bits, 8)) {}
    int64_t count, width, pitch;
  };

  // pack.cpp
  Values load_source(const Matrix& matrix, const Peer& peer, const Patch& patch);
  void stage_plain(const Matrix& matrix, const Peer& peer, const Patch& patch, float* out);
  void stage_differences(const Matrix& matrix, const Peer& peer, const Patch& patch, float* out);
  Values without_nonfinite(Values values, int count);
  void pack_exact(const Matrix& matrix, const Peer& peer, const Patch& patch);
  void pack_rotated(const Matrix& matrix, const Peer& peer, const Patch& patch);
  void write_scales(const Matrix& matrix, const Peer& peer, const Region& group, bool nonfinite);
  void encode(const Matrix& matrix, const Peer& peer, const Patch& patch, Values values,
              Factors enc, bool nonfinite);
  void feed_back(const Matrix& matrix, const Peer& peer, const Patch& patch, Factors dec);
  void keep_residual(const Matrix& matrix, const Peer& peer, const Patch& patch);

  // unpack.cpp
  ScaleRule scale_rule(const Matrix& matrix, const Peer& peer) const;
  Factors load_factors(const Matrix& matrix, const Peer& peer, const Patch& patch, int slot);
  const uint8_t* load_codes(const Matrix& matrix, const Peer& peer, const Patch& patch, int slot);
  void decode(const Matrix& matrix, const Peer& peer, const Patch& patch, DType dtype,
              uint8_t* out);
  void unpack_exact(const Matrix& matrix, const Peer& peer, const Patch& patch);
  Term load_term(const Matrix& matrix, const Peer& peer, const Patch& patch, int slot);

  // Between a patch's dense rows and its padded ones, for elements of `bits`.
  void pad(const Patch& patch, int bits, const void* dense, void* padded) const {
    const RowBytes rows(patch, bits);
    uint8_t* out = static_cast<uint8_t*>(padded);
    loops_.repitch(static_cast<const uint8_t*>(dense), rows.width, rows.count, out, rows.pitch);
    std::fill(out + rows.count * rows.pitch, out + patch.size * bits / 8, 0);
  }

  void unpad(const Patch& patch, int bits, const void* padded, void* dense) const {
    const RowBytes rows(patch, bits);
    loops_.repitch(static_cast<const uint8_t*>(padded), rows.pitch, rows.count,
                   static_cast<uint8_t*>(dense), rows.width);
  }

  // The loops also read the factors of the granules that fill up a patch's last step.
  static void clear_padding(const Matrix& matrix, float* factors, int count) {
    std::fill_n(factors + count, kStep >> matrix.shift(), 0.0f);
  }

  // What the matrix's tensor offsets count from, for a peer.
  uint8_t* plain(const Matrix& matrix, const Peer& peer, int list_shift = 0) const {
    if (matrix.home == nullptr) return operands_.tensor + peer.tensor_offset;
    const auto [tensor, offset, peer_stride] = *matrix.home;
    const int64_t first = offset + peer.tensor_offset / table_.peer_stride * peer_stride;
    return operands_.tensor +
           (operands_.tensor_shifts[tensor + list_shift] + first - matrix.segment.tensor_offset);
  }

  // Likewise in its base; null if it has none.
  uint8_t* base(const Matrix& matrix, const Peer& peer) const {
    return table_.base_shift == 0 ? nullptr : plain(matrix, peer, table_.base_shift);
  }

  bool is_unchanged(const Matrix& matrix) const {
    if (table_.flags_index == 0) return false;
    return operands_.tensor[operands_.tensor_shifts[table_.flags_index] + matrix.home->tensor] == 0;
  }

  // Whether the values that get quantized are the plain tensor's own.
  bool reads_in_place() const { return table_.base_shift == 0 && !operands_.residual; }

  // For a contiguous region.
  Values plain_at(const Matrix& matrix, const Peer& peer, const Region& region) const {
    return {plain(matrix, peer) + matrix.tensor_offset(region), codec_.dtype};
  }

  uint8_t* codes_at(const Matrix& matrix, const Peer& peer, const Patch& patch) const {
    return operands_.data + peer.packed_offset + matrix.code_offset(patch);
  }

  uint8_t* wire_at(const Matrix& matrix, const Peer& peer, const Patch& patch) const {
    return operands_.data + peer.packed_offset + matrix.segment.data_offset +
           matrix.position(patch) * item_size(codec_.wire_dtype);
  }

  uint8_t* scales_at(const Matrix& matrix, const Peer& peer, const Region& region) const {
    return operands_.scales + peer.packed_offset + matrix.segment.scale_offset +
           matrix.first_block(region) * scale_size();
  }

  float tensor_amax(const Matrix& matrix, const Peer& peer) const {
    float amax;
    memcpy(&amax, operands_.amax + peer.packed_offset + matrix.segment.amax_offset, sizeof amax);
    return amax;
  }

  int scale_size() const { return scale_bytes(codec_.rule); }
  bool is_rotated() const { return codec_.rule == Rule::kHadamard; }
  static int bits(DType dtype) { return 8 * item_size(dtype); }
  static Values floats(const float* values) {
    return {reinterpret_cast<const uint8_t*>(values), DType::kFloat32};
  }
  static uint8_t* bytes(float* values) { return reinterpret_cast<uint8_t*>(values); }

  const Loops& loops_;
  const Table& table_;
  const Codec& codec_;
  const Operands& operands_;
  bool met_nonfinite_ = false;

  // By element.
  alignas(64) float values_[kPatchSize];
  alignas(64) float finite_[kPatchSize];
  alignas(64) float spare_[kPatchSize];
  alignas(64) float staged_[kPatchSize];  // On their way to being padded, or from there.
  alignas(64) uint8_t codes_[kMaxTerms][kPatchSize];
  alignas(64) float decoded_[kMaxTerms][kPatchSize];

  // By granule or block.
  alignas(64) uint32_t granule_amax_[kMaxGranules];
  alignas(64) uint32_t block_amax_[kMaxGranules];
  alignas(64) uint32_t block_worst_[kMaxGranules];  // As block_amax_, but with NaN and Inf.
  alignas(64) float enc_[kMaxGranules + kSlack];
  alignas(64) float dec_[kMaxTerms][kMaxGranules + kSlack];
  alignas(64) float spread_[kMaxTerms][kPatchSize >> kCoarseShift];
};

}  // namespace fp8comm::cpu
