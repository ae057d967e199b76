// Two ways to pack a tile of a matrix by its columns.
#pragma once

#include <vector>

#include "cpu/turning.h"
#include "cpu/worker.h"

namespace fp8comm::cpu {

// Packs turned strips with the usual kernel.
class StripPacker {
 public:
  StripPacker(const Loops& loops, const ColumnPack& job, int64_t most_rows)
      : job_(job),
        size_(item_size(job.codec.dtype)),
        codes_(scratch(kLineBytes / size_ * job.code_bytes(most_rows))),
        scales_(scratch(kLineBytes / size_ * job.blocks(most_rows) * job.scale_size())),
        table_{job.codec, {}, {{0, 0}}, {}},
        worker_(std::make_unique<Worker>(loops, table_, operands_)) {
    operands_.data = codes_.get(), operands_.scales = scales_.get();
    operands_.amax = const_cast<uint8_t*>(job.amax), operands_.key = job.key;
  }

  void pack(const Region& strip, uint8_t* turned, int64_t pitch) {
    const auto scale_bytes = [&](int64_t rows) { return job_.blocks(rows) * job_.scale_size(); };
    const int64_t all_codes = job_.code_bytes(job_.rows), all_scales = scale_bytes(job_.rows);
    const Rect<uint8_t> codes = {job_.data + strip.col * all_codes + job_.code_bytes(strip.row),
                                 all_codes, strip.cols, job_.code_bytes(strip.rows)};
    const Rect<uint8_t> scales = {job_.scales + strip.col * all_scales + scale_bytes(strip.row),
                                  all_scales, strip.cols, scale_bytes(strip.rows)};
    codes.prefetch(), scales.prefetch();
    if (job_.key == nullptr) {
      operands_.tensor = turned;
      pack({strip.cols, strip.rows, pitch == strip.rows * size_ ? strip.cols : 1, pitch});
    }
    // Random bits follow an element's offset, so each row pretends to lie in the whole transpose.
    for (int64_t i = 0; i < strip.cols && job_.key != nullptr; ++i) {
      const int64_t offset = ((strip.col + i) * job_.rows + strip.row) * size_;
      operands_.tensor = reinterpret_cast<uint8_t*>(uintptr_t(turned + i * pitch) - offset);
      pack({1, strip.rows, 1, 0, offset, i * codes.bytes, i * scales.bytes});
    }
    copy(codes_.get(), codes.bytes, codes);
    copy(scales_.get(), scales.bytes, scales);
  }

 private:
  void pack(const Segment& segment) {
    const Matrix matrix(job_.codec, segment, true);
    const Tiling groups = matrix.block_groups();
    for (int64_t i = 0; i < groups.size(); ++i) worker_->pack(matrix, table_.peers[0], groups[i]);
  }

  const ColumnPack& job_;
  const int size_;
  Scratch codes_, scales_;
  Table table_;
  Operands operands_;
  std::unique_ptr<Worker> worker_;
};

// Packs a tile across its columns, which is faster, but rounds only to nearest and rotates nothing.
class BandPacker {
 public:
  BandPacker(const Loops& loops, const ColumnPack& job, int64_t most_cols)
      : loops_(loops),
        job_(job),
        size_(item_size(job.codec.dtype)),
        pitch_(round_up(most_cols * size_, kLineBytes) | kLineBytes),
        copy_(scratch(kBandRows * pitch_)),
        amax_(most_cols),
        enc_(kMostBlocks * most_cols),
        stored_(enc_.size() * job.scale_size()) {
    float amax = 0.0f;
    if (job.codec.rule == Rule::kNv) memcpy(&amax, job.amax, sizeof amax);
    rule_ = {job.codec, nv_tensor_scale(amax), false};
  }

  // The tile is one band, or whole columns. Gives up, with nothing written, at a NaN or an Inf.
  bool pack(const Region& tile, const Region& next) {
    const bool is_whole = job_.codec.block_cols == kWhole;
    const int cols = tile.cols, size = job_.scale_size();
    const int64_t block = job_.block(), blocks = job_.blocks(tile.rows);
    for (int64_t i = 0; i < blocks; ++i) {
      const Rows rows =
          rows_of({tile.row + i * block, tile.col, std::min(block, tile.rows - i * block), cols});
      uint8_t* const copy = is_whole ? nullptr : &copy_[i * block * pitch_];
      if (loops_.measure_columns(rows, job_.codec.dtype, cols, amax_.data(), copy, pitch_) >=
          kInfBits)
        return false;
      loops_.choose_scales(rule_, amax_.data(), cols, &stored_[i * cols * size], &enc_[i * cols]);
    }
    const int64_t scales_pitch = job_.blocks(job_.rows) * size;
    uint8_t* const scales = job_.scales + tile.col * scales_pitch + job_.blocks(tile.row) * size;
    const uint8_t* const stored = stored_.data();
    for (int col = 0; col < cols; ++col) {
      uint8_t* const to = scales + col * scales_pitch;
      __builtin_prefetch(to + 16 * scales_pitch);
      for (int64_t i = 0; i < blocks; ++i) {
        // Copies of a constant size need no call.
        if (size == 1) to[i] = stored[i * cols + col];
        if (size == 2) memcpy(to + 2 * i, stored + 2 * (i * cols + col), 2);
        if (size == 4) memcpy(to + 4 * i, stored + 4 * (i * cols + col), 4);
      }
    }
    const Tiling bands(tile, kBandRows, cols);
    const int64_t codes_pitch = job_.code_bytes(job_.rows);
    for (int64_t i = 0; i < bands.size(); ++i) {
      const Region band = bands[i];
      if (is_whole) {
        const Rows rows = rows_of(band);
        copy(rows.first, rows.pitch, {copy_.get(), pitch_, band.rows, cols * size_});
      }
      uint8_t* const codes = job_.data + band.col * codes_pitch + job_.code_bytes(band.row);
      loops_.encode_columns(job_.codec.element,
                            {{copy_.get(), pitch_, int(band.rows)},
                             job_.codec.dtype,
                             cols,
                             enc_.data(),
                             is_whole ? kBandRows : int(block),
                             codes,
                             codes_pitch,
                             rows_of(i + 1 < bands.size() ? bands[i + 1] : next)});
    }
    return true;
  }

 private:
  static constexpr int kMostBlocks = kBandRows / 16;

  Rows rows_of(const Region& region) const {
    return {job_.plain + (region.row * job_.cols + region.col) * size_, job_.cols * size_,
            int(region.rows)};
  }

  const Loops& loops_;
  const ColumnPack& job_;
  const int size_;
  const int64_t pitch_;
  Scratch copy_;
  std::vector<uint32_t> amax_;
  std::vector<float> enc_;
  std::vector<uint8_t> stored_;
  ScaleRule rule_;
};

}  // namespace fp8comm::cpu
