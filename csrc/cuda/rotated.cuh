// The rotated formats. A patch has as many blocks as a warp has lanes, so each lane takes a whole
// one and the transform needs no shuffle. Only the codes' planes depend on the width.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/rotation.cuh"
#include "cuda/unpack.cuh"

namespace fp8comm::cuda {

// This lane's block of a patch, and where a stage has its codes.
class LaneBlock {
 public:
  FP8COMM_DEVICE explicit LaneBlock(const Patch& patch, int known_bits = 0)
      : bits(known_bits != 0 ? known_bits : code_bits(patch.launch.codec.element)),
        patch_(patch),
        log_across_(patch.tiling.log_width - 2),
        log_pitch_(log_across_ + (bits == 6 ? 6 : bits / 4 + 4)) {}

  FP8COMM_DEVICE bool exists() const {
    return row() < patch_.rows && column() * kRotatedBlock < patch_.cols;
  }

  // Of the whole patch. A short block's codes are all there.
  FP8COMM_DEVICE Rect data(int64_t shift) const {
    const Tiling& tiling = patch_.tiling;
    const int64_t offset =
        tiling.data_offset + shift + patch_.row * tiling.data_stride + (patch_.col >> 3) * bits;
    const int width = (patch_.cols + kRotatedBlock - 1) / kRotatedBlock * bytes();
    return {patch_.launch.operands.data + offset,
            tiling.data_stride,
            patch_.rows,
            width,
            log_pitch_,
            ((patch_.rows - 1) << log_pitch_) + width,
            {}};
  }

  FP8COMM_DEVICE void write(Stage stage, const ByteCodes& codes) const {
    if (bits == 8) return write_plane<8>(stage, 0, codes);
    if (bits >= 4) write_plane<4>(stage, 0, codes);
    if (bits != 4) write_plane<2>(stage, 8 * (bits - 2), codes);
  }

  FP8COMM_DEVICE void read(Stage stage, ByteCodes& codes) const {
    for (uint32_t& word : codes) word = 0;
    if (bits == 8) return read_plane<8>(stage, 0, codes);
    if (bits >= 4) read_plane<4>(stage, 0, codes);
    if (bits != 4) read_plane<2>(stage, 8 * (bits - 2), codes);
  }

  const int bits;

 private:
  FP8COMM_DEVICE int row() const { return lane() >> log_across_; }
  FP8COMM_DEVICE int column() const { return lane() & ((1 << log_across_) - 1); }
  FP8COMM_DEVICE int bytes() const { return bits * kRotatedBlock / 8; }

  FP8COMM_DEVICE uint4& vector(Stage stage, int offset) const {
    return stage.word<uint4>((row() << log_pitch_) + column() * bytes() + offset);
  }

  // Stages `kWidth` bits of each code. Of six, those are the high four or the low two.
  template <int kWidth>
  FP8COMM_DEVICE void write_plane(Stage stage, int offset, const ByteCodes& codes) const {
    const auto word = [&](int i) {
      if constexpr (kWidth == 8) {
        return codes[i];
      } else if constexpr (kWidth == 4) {
        const auto pairs = [&](int k) {
          // The product's high half shifts by 2 and by 6, and adds, in one instruction.
          if (bits == 6) return __umulhi(codes[2 * i + k] & 0x3C3C3C3Cu, 17u << 26);
          return codes[2 * i + k] + (codes[2 * i + k] >> 4);
        };
        return __byte_perm(pairs(0), pairs(1), 0x6420);
      } else {
        // The product lines up a word's four codes in its high byte.
        const auto four = [&](int k) {
          return (bits == 2 ? codes[4 * i + k] : codes[4 * i + k] & 0x03030303u) * 0x01041040u;
        };
        const auto eight = [&](int k) { return __byte_perm(four(k), four(k + 1), 0x73); };
        return __byte_perm(eight(0), eight(2), 0x5410);
      }
    };
#pragma unroll
    for (int i = 0; i < 2 * kWidth; i += 4) {
      store_shared(vector(stage, offset + 4 * i), {word(i), word(i + 1), word(i + 2), word(i + 3)});
    }
  }

  // Appends `kWidth` low bits to each code.
  template <int kWidth>
  FP8COMM_DEVICE void read_plane(Stage stage, int offset, ByteCodes& codes) const {
#pragma unroll
    for (int first = 0; first < 2 * kWidth; first += 4) {
      const uint4 four = vector(stage, offset + 4 * first);
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4 * 8 / kWidth; ++i) {
        const uint32_t word = words[i / (8 / kWidth)];
        uint32_t& code = codes[first * 8 / kWidth + i];
        if constexpr (kWidth == 8) {
          code = word;
        } else if constexpr (kWidth == 4) {
          code = __byte_perm(word, word >> 4, i % 2 ? 0x7362 : 0x5140) & 0x0F0F0F0Fu;
        } else {
          const uint32_t halves = __byte_perm(word, word >> 4, 0x4400 + 0x1111 * (i % 4));
          code = code * 4 + (__byte_perm(halves, halves >> 2, 0x6240) & 0x03030303u);
        }
      }
    }
  }

  const Patch& patch_;
  const int log_across_;
  const int log_pitch_;
};

// With error feedback, one kernel serves all widths, and `kBits` is 0.
template <int kBits, bool kFeedback>
FP8COMM_DEVICE void pack_rotated_patch(const Work& work, const IndexedPeer& peer) {
  const Patch& patch = work.patch;
  if (patch.steps == 0) return;
  const Staged source = stage_source<kFeedback>(work, peer);
  const LaneBlock own(patch, kBits);
  if (own.exists()) {
    Rotated block(source);
    ByteCodes codes;
    uint16_t stored = block.encode(own.bits, codes);
    if (block.had_nonfinite && !patch.launch.codec.zero_nonfinite) stored = kRotatedNanScale;
    own.write(work.spare, codes);
    work.packed.unswizzled<uint16_t>(lane() * sizeof stored) = stored;

    if constexpr (kFeedback) {
      if (block.had_nonfinite) *patch.launch.operands.overflowed = 1;
      Unrotated sent;
      sent.open(own.bits, codes, stored);
#pragma unroll
      for (int quarter = 0; quarter < kSteps; ++quarter) {
        Values decoded;
        sent.decode(quarter, kFloatMax, decoded);
        stage_loss(source, Quarter{quarter}, decoded);
      }
    }
  }
  flush(own.data(peer.packed_offset), work.spare);
  flush(patch.scales(peer.packed_offset), work.packed);
  if (kFeedback) flush_residual(work, source, peer);
}

// As `PackedStage`, whose steps are here the quarters of the lane's block.
class RotatedStage : public Unrotated {
 public:
  using Step = Quarter;

  static FP8COMM_DEVICE int steps(const Patch& patch) { return LaneBlock(patch).exists() * kSteps; }

  FP8COMM_DEVICE RotatedStage(const Patch& patch, Stage stage) : patch_(patch), stage_(stage) {}

  FP8COMM_DEVICE void request(const Peer& peer) const {
    cuda::request(LaneBlock(patch_).data(peer.packed_offset), stage_ + kScaleStageBytes);
    cuda::request(patch_.scales(peer.packed_offset), stage_);
  }

  FP8COMM_DEVICE void open() {
    const LaneBlock own(patch_);
    ByteCodes codes;
    own.read(stage_ + kScaleStageBytes, codes);
    Unrotated::open(own.bits, codes, stage_.unswizzled<uint16_t>(lane() * sizeof(uint16_t)));
  }

 private:
  const Patch& patch_;
  Stage stage_;
};

FP8COMM_DEVICE void unpack_rotated_patch(const Work& work, const IndexedPeer& peer) {
  if (work.patch.steps == 0) return;
  RotatedStage packed(work.patch, work.packed);
  packed.request(peer);
  request_base(work, peer);
  await_requests();
  if (LaneBlock(work.patch).exists()) {
    const DType dtype = work.patch.launch.codec.dtype;
    packed.open();
#pragma unroll
    for (int quarter = 0; quarter < kSteps; ++quarter) {
      Values values;
      packed.decode(quarter, largest_finite(dtype), values);
      write_values({work.values, dtype}, Quarter{quarter}, values);
    }
  }
  add_base(work);
  flush_plain(work, peer, work.values);
}

template <int kBits, bool kFeedback>
__global__ void __launch_bounds__(kLanes << kLogHeavyWarps, kFeedback ? 2 : 4)
    pack_rotated_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<Work, pack_rotated_patch<kBits, kFeedback>>(launch);
}

__global__ void __launch_bounds__(kLanes << kLogHeavyWarps, 3)
    unpack_rotated_kernel(const __grid_constant__ Launch launch) {
  for_each_peer_and_patch<Work, unpack_rotated_patch>(launch);
}

__global__ void __launch_bounds__(kLanes << kLogHeavyWarps, 2)
    reduce_rotated_kernel(const __grid_constant__ Launch launch) {
  for_each_patch<Work>(launch, [](const Work& work) { reduce_patch<RotatedStage>(work); });
}

}  // namespace fp8comm::cuda
