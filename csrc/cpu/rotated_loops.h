// The loops of the rotated formats. A block is a few vectors, which stay in registers.
#pragma once

#include <utility>

#include "codec/rotated.h"
#include "cpu/decode_loops.h"
#include "cpu/encode_loops.h"

namespace fp8comm::cpu {
namespace {

template <typename V>
constexpr int kLanesOf = kVectorBytes / sizeof(V{}[0]);

// A step of the transform takes long, so it needs the vectors of several blocks to keep a core
// busy.
template <typename V>
struct Blocks {
  static constexpr int kVectorsEach = kRotatedBlock / kLanesOf<V>;
  static constexpr int kCount = kVectorsEach < 8 ? 8 / kVectorsEach : 1;
  static constexpr int kVectors = kCount * kVectorsEach;
  V vectors[kVectors];
};

// Lane i is `magnitude`, negated if bit i of `signs` is set.
template <typename V, typename T, int... kLane>
FP8COMM_INLINE constexpr V signed_lanes(uint64_t signs, T magnitude,
                                        std::integer_sequence<int, kLane...>) {
  return V{T(signs >> kLane & 1 ? -magnitude : magnitude)...};
}

// The fixed signs of one of the blocks' vectors.
template <typename V, typename T>
FP8COMM_INLINE constexpr V block_signs(int vector, T magnitude) {
  constexpr int kCount = kLanesOf<V>;
  return signed_lanes<V>(kRotatedSignBits >> vector * kCount % kRotatedBlock, magnitude,
                         std::make_integer_sequence<int, kCount>{});
}

// Lanes that lie kStride apart become their sum and their difference.
template <int kStride, int... kLane>
FP8COMM_INLINE Floats butterfly(Floats v, std::integer_sequence<int, kLane...>) {
  constexpr Floats kSigns = {(kLane & kStride ? -1.0f : 1.0f)...};
  return multiply_add(v, kSigns, Floats(FP8COMM_SHUFFLE(Ints(v), Ints(v), (kLane ^ kStride)...)));
}

template <int kStride, int... kLane>
FP8COMM_INLINE Shorts butterfly(Shorts v, std::integer_sequence<int, kLane...>) {
  constexpr Shorts kSigns = {uint16_t(kLane & kStride ? -1 : 1)...};
  return v * kSigns + FP8COMM_SHUFFLE(v, v, (kLane ^ kStride)...);
}

template <int kStride = 1, typename V>
FP8COMM_INLINE void transform(Blocks<V>& block) {
  constexpr int kApart = kStride / kLanesOf<V>;
#pragma GCC unroll 16
  for (int i = 0; i < block.kVectors; ++i) {
    V& low = block.vectors[i];
    if constexpr (kApart == 0) {
      low = butterfly<kStride>(low, std::make_integer_sequence<int, kLanesOf<V>>{});
    } else if ((i & kApart) == 0) {
      const V high = block.vectors[i + kApart];
      block.vectors[i + kApart] = low - high;
      low += high;
    }
  }
  if constexpr (2 * kStride < kRotatedBlock) transform<2 * kStride>(block);
}

template <typename Body>
FP8COMM_INLINE void with_bits(Element element, Body body) {
  with_constant<4, 8, 6, 2>(code_bits(element), body);
}

// If fewer than a whole group of blocks are `left`, the last is read again.
template <DType kDType>
FP8COMM_INLINE Blocks<Floats> rotate_blocks(const uint8_t* from, int left) {
  Blocks<Floats> blocks;
#pragma GCC unroll 16
  for (int i = 0; i < blocks.kVectors; ++i) {
    const int block = i < blocks.kVectorsEach ? 0 : min(i / blocks.kVectorsEach, left - 1);
    const int first = block * kRotatedBlock + i % blocks.kVectorsEach * kLanes;
    blocks.vectors[i] = load_values<kDType>(from + first * item_size(kDType)) *
                        block_signs<Floats>(i, 1.0f / kRotatedBlock);
  }
  transform(blocks);
  return blocks;
}

// Lane i is what `combine` makes of all the lanes of vector i.
template <int kVectors = kLanes, typename Combine>
FP8COMM_INLINE Ints fold_each(const Ints* vectors, Combine combine) {
  if constexpr (kVectors == 1) {
    return *vectors;
  } else {
    const Fold folded = fold(fold_each<kVectors / 2>(vectors, combine),
                             fold_each<kVectors / 2>(vectors + kVectors / 2, combine), kVectors);
    return combine(folded.some, folded.others);
  }
}

// Stores the codes that follow the block's `first` ones.
template <int kBits>
FP8COMM_INLINE void store_planes(uint8_t* block, int first, Bytes codes) {
  if constexpr (kBits == 8) store(block + first, codes);
  if constexpr (kBits == 4) store_nibbles(block + first / 2, codes);
  if constexpr (kBits == 2) store_crumbs(block + first / 4, codes);
  if constexpr (kBits == 6) {
    store_planes<4>(block, first, Bytes(Shorts(codes) >> 2 & 0x0F0F));
    store_planes<2>(block + kRotatedBlock / 2, first, codes & 3);
  }
}

template <int kBits>
FP8COMM_INLINE Shorts load_planes(const uint8_t* block, int first) {
  if constexpr (kBits == 8) {
    return load_signed_bytes_as_shorts(block + first) & 0xFF;
  } else if constexpr (kBits == 4) {
    const Ints pairs = load_signed_bytes(block + first / 2) & 0xFF;
    return Shorts(pairs | pairs << 12) & 15;
  } else if constexpr (kBits == 2) {
    const Ints pairs = load_nibbles(block + first / 4) & 15;
    return Shorts(pairs | pairs << 14) & 3;
  } else {
    return load_planes<4>(block, first) << 2 | load_planes<2>(block + kRotatedBlock / 2, first);
  }
}

// Writes a rotated block's codes, and the lanes of the two sums that its scale needs.
template <int kBits>
FP8COMM_INLINE void round_block(const Floats* rotated, float enc, uint8_t* codes, Ints& squares,
                                Ints& products) {
  constexpr uint8_t kHalf = 1 << (kBits - 1);
  constexpr int16_t kWidth = 1 << dropped_bits(kBits);
  constexpr SignedShorts kZero = {};
  squares = products = Ints{};
  const auto round_pair = [&](const Floats* pair) {
    const SignedShorts fine = saturate(floor_ints(pair[0] * enc), floor_ints(pair[1] * enc));
    SignedShorts kept = fine;
    if constexpr (kBits == 2)
      kept = max(min(fine, kZero + int16_t{2 * kWidth - 1}), kZero - int16_t{2 * kWidth});
    squares += multiply_pairs(fine, fine);
    products += multiply_pairs(fine, (kept & int16_t{-kWidth}) | int16_t{kWidth / 2});
    return kept >> dropped_bits(kBits);
  };
#pragma GCC unroll 4
  for (int first = 0; first < kRotatedBlock; first += 4 * kLanes, rotated += 4) {
    const Bytes steps = saturate(round_pair(rotated), round_pair(rotated + 2));
    store_planes<kBits>(codes, first, restore_order(steps) + kHalf);
  }
}

// Few enough blocks to stay in L1, and a multiple of kLanes: their scales are worked out in
// vectors.
constexpr int kBatch = 32;
constexpr int kBlockVectors = Blocks<Floats>::kVectorsEach;

// Writes the rotated blocks, and the `magnitude_bits` of each one's largest value.
template <DType kDType>
FP8COMM_LOOP void rotate_batch(const uint8_t* in, int count, Floats* rotated, uint32_t* amax) {
  constexpr int kInBytes = kRotatedBlock * item_size(kDType), kGroup = Blocks<Floats>::kCount;
  Ints sizes[kBatch];
  for (int i = 0; i < count; i += kGroup) {
    const Blocks<Floats> blocks = rotate_blocks<kDType>(in + i * kInBytes, count - i);
#pragma GCC unroll 2
    for (int block = 0; block < kGroup; ++block) {
      prefetch(in + (i + block) * kInBytes, kInBytes / 2, kPatchSize * item_size(kDType));
      Ints size = {};
#pragma GCC unroll 16
      for (int v = 0; v < kBlockVectors; ++v) {
        const Floats values = blocks.vectors[block * kBlockVectors + v];
        rotated[(i + block) * kBlockVectors + v] = values;
        size = v == 0 ? magnitudes(values) : max(size, magnitudes(values));
      }
      sizes[i + block] = size;
    }
  }
  for (int i = count; i % kLanes != 0; ++i) sizes[i] = Ints{};
  for (int i = 0; i < count; i += kLanes) store(amax + i, fold_each(sizes + i, max<Ints>));
}

// Meanwhile fetches what `rotate_batch` leaves out of the input after `in`.
template <int kBits>
FP8COMM_LOOP void round_batch(Floats* rotated, int count, const uint32_t* amax, uint8_t* codes,
                              uint8_t* scales, Values in) {
  constexpr int kBytes = kRotatedBlock * kBits / 8;
  const int half_block = kRotatedBlock / 2 * item_size(in.dtype);
  float enc[kBatch];
  for (int i = 0; i < count; i += kLanes)
    store(enc + i, rotated_enc(kBits, load<Floats>(amax + i)));

  Ints squares[kBatch], products[kBatch];
  for (int i = 0; i < count; ++i, rotated += kBlockVectors) {
    if (__builtin_expect(amax[i] < to_bits(1 / kBoost), false)) {
      for (int v = 0; v < kBlockVectors; ++v) rotated[v] *= kBoost;
    }
    const uint8_t* second_half = in.bytes + (2 * i + 1) * half_block;
    prefetch(second_half, 1, kPatchSize * item_size(in.dtype));
    prefetch(codes + i * kBytes, 1, kOutputAhead);
    round_block<kBits>(rotated, enc[i], codes + i * kBytes, squares[i], products[i]);
  }

  for (int i = count; i % kLanes != 0; ++i) squares[i] = products[i] = Ints{};
  uint16_t stored[kBatch + kLanes];
  for (int i = 0; i < count; i += kLanes) {
    const auto sum = [=](const Ints* lanes) {
      const auto add = [](Ints a, Ints b) { return Ints(Words(a) + Words(b)); };
      return __builtin_convertvector(fold_each(lanes + i, add), Floats);
    };
    const Floats scale =
        rotated_scale(sum(squares), sum(products), load<Floats>(amax + i), load<Floats>(enc + i));
    store(stored + i, narrow_to_bfloat16({scale, scale}));
  }
  memcpy(scales, stored, 2 * count);
}

uint32_t encode_rotated(Element element, Values in, int count, uint8_t* codes, uint8_t* scales,
                        uint32_t* amax) {
  const int num_blocks = count / kRotatedBlock;
  Floats rotated[kBatch * kBlockVectors];
  for (int first = 0; first < num_blocks; first += kBatch) {
    const int size = min(kBatch, num_blocks - first);
    const Values batch = {in.bytes + first * kRotatedBlock * item_size(in.dtype), in.dtype};
    with_dtype(in.dtype,
               [&](auto dtype) { rotate_batch<dtype>(batch.bytes, size, rotated, amax + first); });
    with_bits(element, [&](auto bits) {
      round_batch<bits>(rotated, size, amax + first, codes + first * kRotatedBlock * bits / 8,
                        scales + 2 * first, batch);
    });
  }
  uint32_t largest = 0;
  for (int i = 0; i < num_blocks; ++i) largest = max(largest, amax[i]);
  return largest;
}

// The transform of the blocks' odd levels, with the signs undone. It fits 16 bits.
template <int kBits>
FP8COMM_INLINE Blocks<Shorts> unrotate_blocks(const uint8_t* codes, int left) {
  Blocks<Shorts> blocks;
#pragma GCC unroll 8
  for (int i = 0; i < blocks.kVectors; ++i) {
    const int block = i < blocks.kVectorsEach ? 0 : min(i / blocks.kVectorsEach, left - 1);
    blocks.vectors[i] = load_planes<kBits>(codes + block * kRotatedBlock * kBits / 8,
                                           i % blocks.kVectorsEach * 2 * kLanes);
  }
  transform(blocks);
#pragma GCC unroll 8
  for (int i = 0; i < blocks.kVectors; ++i) {
    // A level is twice its code less a constant, whose transform is all in a block's first lane.
    constexpr Shorts kConstant = {kRotatedBlock / 2 * ((1 << kBits) - 1)};
    if (i % blocks.kVectorsEach == 0) blocks.vectors[i] -= kConstant;
    blocks.vectors[i] *= block_signs<Shorts>(i, uint16_t{2});
  }
  return blocks;
}

template <int kBits, DType kDType>
FP8COMM_LOOP void decode_blocks(const uint8_t* codes, const uint8_t* __restrict scales,
                                int num_blocks, uint8_t* __restrict out) {
  constexpr int kBytes = kRotatedBlock * kBits / 8, kOutBytes = kRotatedBlock * item_size(kDType);
  constexpr float kLimit = largest_finite(kDType);
  float dec[kPatchSize / kRotatedBlock];
  uint32_t largest = 0;
  for (int i = 0; i < num_blocks; ++i) {
    dec[i] = plain_nan(rotated_dec(kBits, load<uint16_t>(scales + 2 * i)));
    largest = max(largest, magnitude_bits(dec[i]));
  }
  const bool is_within = from_bits(largest) <= kLimit / (kRotatedBlock << kBits);
  for (int first = 0; first < num_blocks; first += Blocks<Shorts>::kCount) {
    prefetch(codes + first * kBytes, Blocks<Shorts>::kCount * kBytes, kPatchSize);
    const Blocks<Shorts> blocks =
        unrotate_blocks<kBits>(codes + first * kBytes, num_blocks - first);
#pragma GCC unroll 8
    for (int v = 0; v < blocks.kVectors; ++v) {
      const int block = first + v / blocks.kVectorsEach;
      if (block == num_blocks) break;
      const Pair sums = widen_shorts(SignedShorts(blocks.vectors[v]));
      // Adding zero turns -0 into +0.
      Pair values = {multiply_add(sums.first, splat(dec[block]), Floats{}),
                     multiply_add(sums.second, splat(dec[block]), Floats{})};
      if (__builtin_expect(!is_within, false)) {
        values = {clamp(values.first, splat(kLimit)), clamp(values.second, splat(kLimit))};
      }
      constexpr int kPairBytes = kOutBytes / Blocks<Shorts>::kVectorsEach;
      uint8_t* to = out + first * kOutBytes + v * kPairBytes;
      prefetch(to, v * kPairBytes % 64 == 0 ? kPairBytes : 0, kOutputAhead);
      store_values<kDType>(to, values);
    }
  }
}

void decode_rotated(Element element, const uint8_t* codes, const uint8_t* scales, int count,
                    DType out_dtype, uint8_t* out) {
  with_bits(element, [=](auto bits) {
    with_dtype(out_dtype, [=](auto dtype) {
      decode_blocks<decltype(bits){}, dtype>(codes, scales, count / kRotatedBlock, out);
    });
  });
}

}  // namespace
}  // namespace fp8comm::cpu
