// The kernels for a matmul's operands. In the transposing ones, a thread walks down one column: so
// a warp reads adjacent bytes, and each thread writes whole sectors of a row of the result.
#pragma once

#include <type_traits>

#include "codec/operands.h"
#include "codec/scales.h"
#include "cuda/rotation.cuh"
#include "cuda/stochastic.cuh"

namespace fp8comm::cuda {

constexpr int kOperandThreads = 128;
constexpr int kWholeColumnThreads = 512;
constexpr int kColumnRun = 128;  // How many values of a column one thread packs.
constexpr int kSectorBytes = 32;

// Which column, and which run of it, this thread takes. Past the last, `run` is too large.
struct Place {
  FP8COMM_DEVICE explicit Place(int64_t cols) {
    const int64_t thread = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
    run = thread / cols, col = thread - run * cols;
  }
  int64_t run, col;
};

// The first `bytes` of `words`, to an address of any alignment.
template <int kWords>
FP8COMM_DEVICE void store_bytes(uint8_t* to, const uint32_t (&words)[kWords], int64_t bytes) {
  constexpr int kWidest = kWords % 4 == 0 ? 16 : 8;
  if (bytes >= 4 * kWords && reinterpret_cast<uintptr_t>(to) % kWidest == 0) {
#pragma unroll
    for (int i = 0; i < kWords; i += kWidest / 4) {
      if constexpr (kWidest == 16) {
        *reinterpret_cast<uint4*>(to + 4 * i) = {words[i], words[i + 1], words[i + 2],
                                                 words[i + 3]};
      } else {
        *reinterpret_cast<uint2*>(to + 4 * i) = {words[i], words[i + 1]};
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 4 * kWords; ++i) {
    if (i < bytes) to[i] = words[i / 4] >> 8 * (i % 4);
  }
}

// One column of the plain matrix, and its row of the result.
struct Column {
  const ColumnPack& job;
  int64_t col;

  // Zeros lie past its end.
  FP8COMM_DEVICE void read(int64_t row, Values& values) const {
    const int64_t left = job.rows - row;
    if (job.codec.dtype == DType::kFloat32) {
      const float* from = reinterpret_cast<const float*>(job.plain) + row * job.cols + col;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] = i < left ? from[i * job.cols] : 0.0f;
      return;
    }
    const uint16_t* from = reinterpret_cast<const uint16_t*>(job.plain) + row * job.cols + col;
    uint32_t bits[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) bits[i] = i < left ? from[i * job.cols] : 0;
    const bool is_half = job.codec.dtype == DType::kFloat16;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[i] = is_half ? from_float16_pair(bits[i]).x : from_bfloat16(bits[i]);
    }
  }

  FP8COMM_DEVICE Survey survey(int64_t begin, int64_t end, Survey all = {}) const {
#pragma unroll 2
    for (int64_t row = begin; row < end; row += kChunk) {
      Values values;
      read(row, values);
      const Survey one = make_finite(values);
      all = {fmaxf(all.amax, one.amax), all.nonfinite | one.nonfinite};
    }
    return all;
  }

  FP8COMM_DEVICE uint8_t* codes_at(int64_t row) const {
    return job.data + col * job.code_bytes(job.rows) + job.code_bytes(row);
  }

  FP8COMM_DEVICE void write_scale(int64_t index, uint32_t stored) const {
    const int size = job.scale_size();
    uint8_t* const to = job.scales + index * size;
    if (size == 4) *reinterpret_cast<uint32_t*>(to) = stored;
    if (size == 2) *reinterpret_cast<uint16_t*>(to) = stored;
    if (size == 1) *to = stored;
  }

  template <Element kElement>
  FP8COMM_DEVICE Scale choose_scale(Survey block) const {
    const Codec& codec = job.codec;
    Scale scale;
    if (kElement == Element::kCubic) {
      scale = bf16_scale(block.amax);
    } else if (codec.rule == Rule::kMx) {
      scale = mx_scale(kElement, block.amax, codec.floor_scale);
    } else if (kElement == Element::kE2M1) {
      const NvTensorScale tensor = nv_tensor_scale(*reinterpret_cast<const float*>(job.amax));
      scale = nv_scale<DeviceE4M3>(block.amax, tensor, job.key != nullptr);
    } else {
      scale = float_scale(kElement, block.amax, codec.pow2);
    }
    if (block.nonfinite && !codec.zero_nonfinite && !is_fp8(kElement)) {
      scale.stored = nan_scale(codec.rule);
    }
    return scale;
  }

  template <Element kElement>
  FP8COMM_DEVICE void encode(int64_t begin, int64_t end, float enc) const {
#pragma unroll 1
    for (int64_t row = begin; row < end; row += kChunk) {
      Values values;
      read(row, values);
      const uint32_t nonfinite = make_finite(values).nonfinite;
      Codes<kElement> codes;
      quantize_chunk<kElement>(values, enc, job.key != nullptr, codes, [&] {
        return Seed{*job.key, static_cast<uint64_t>(col * job.rows + row)};
      });
      if constexpr (is_fp8(kElement)) {
        if (nonfinite && !job.codec.zero_nonfinite) mark_fp8_nans(nonfinite, codes);
      }
      store_bytes(codes_at(row), codes, job.code_bytes(job.rows - row));
    }
  }
};

// Each block is read twice, the second time from the cache.
template <Element kElement>
__global__ void __launch_bounds__(kOperandThreads)
    pack_columns_kernel(const __grid_constant__ ColumnPack job) {
  const Place place(job.cols);
  const Column column = {job, place.col};
  const int block = job.codec.block_cols;
  const int64_t first = place.run * kColumnRun, last = min(first + kColumnRun, job.rows);
  int64_t index = place.col * job.blocks(job.rows) + place.run * (kColumnRun / block);
  for (int64_t begin = first; begin < last; begin += block) {
    const int64_t end = min(begin + block, last);
    const Scale scale = column.choose_scale<kElement>(column.survey(begin, end));
    column.write_scale(index++, scale.stored);
    column.encode<kElement>(begin, end, scale.enc);
  }
}

// Where a block is a whole column, the warps of a thread block share 32 columns.
template <Element kElement>
__global__ void __launch_bounds__(kWholeColumnThreads)
    pack_whole_columns_kernel(const __grid_constant__ ColumnPack job) {
  const Column column = {job, int64_t{blockIdx.x} * kLanes + lane()};
  const int64_t first = threadIdx.x / kLanes * kColumnRun;
  const int64_t rows = column.col < job.cols ? job.rows : 0;
  constexpr int kWarps = kWholeColumnThreads / kLanes, kStride = kWarps * kColumnRun;
  Survey all = {};
  for (int64_t row = first; row < rows; row += kStride) {
    all = column.survey(row, min(row + kColumnRun, rows), all);
  }
  const Stage amaxes = {0};
  amaxes.unswizzled<float>(threadIdx.x * sizeof(float)) = all.amax;
  __syncthreads();
  for (int i = lane(); i < kWholeColumnThreads; i += kLanes) {
    all.amax = fmaxf(all.amax, amaxes.unswizzled<float>(i * sizeof(float)));
  }
  const Scale scale = column.choose_scale<kElement>(all);
  if (first == 0 && rows > 0) column.write_scale(column.col, scale.stored);
  for (int64_t row = first; row < rows; row += kStride) {
    column.encode<kElement>(row, min(row + kColumnRun, rows), scale.enc);
  }
}

// `kWidth` bits of each code, from bit `kShift` on.
template <int kWidth, int kShift>
FP8COMM_DEVICE void store_plane(uint8_t* to, const ByteCodes& codes) {
  uint32_t words[kRotatedBlock * kWidth / 32] = {};
#pragma unroll
  for (int i = 0; i < kRotatedBlock; ++i) {
    const uint32_t code = codes[i / 4] >> (8 * (i % 4) + kShift) & ((1 << kWidth) - 1);
    words[i * kWidth / 32] |= code << i * kWidth % 32;
  }
  store_bytes(to, words, sizeof words);
}

// Each thread takes one block, through its own part of shared memory.
__global__ void __launch_bounds__(kOperandThreads)
    pack_rotated_columns_kernel(const __grid_constant__ ColumnPack job) {
  const Place place(job.cols);
  const Column column = {job, place.col};
  const int64_t row = place.run * kRotatedBlock;
  if (row >= job.rows) return;
  constexpr int kWarpBytes = kLanes * kRotatedBlock * sizeof(float);
  const Staged own = {{static_cast<int>(threadIdx.x / kLanes * kWarpBytes)}, job.codec.dtype};
#pragma unroll
  for (int quarter = 0; quarter < kSteps; ++quarter) {
    Values values;
    column.read(row + quarter * kChunk, values);
    write_values(own, Quarter{quarter}, values);
  }
  const int bits = code_bits(job.codec.element);
  Rotated block(own);
  ByteCodes codes;
  uint16_t stored = block.encode(bits, codes);
  if (block.had_nonfinite && !job.codec.zero_nonfinite) stored = kRotatedNanScale;
  column.write_scale(place.col * job.blocks(job.rows) + place.run, stored);
  uint8_t* const to = column.codes_at(row);
  if (bits == 8) store_plane<8, 0>(to, codes);
  if (bits == 6) store_plane<4, 2>(to, codes), store_plane<2, 0>(to + kRotatedBlock / 2, codes);
  if (bits == 4) store_plane<4, 0>(to, codes);
  if (bits == 2) store_plane<2, 0>(to, codes);
}

template <int kBits>
FP8COMM_DEVICE void transpose_sector(const Transposition& job, Place place) {
  using Loaded =
      std::conditional_t<kBits == 32, uint32_t, std::conditional_t<kBits == 16, uint16_t, uint8_t>>;
  constexpr int kCount = kSectorBytes * 8 / kBits;
  const int64_t row = place.run * kCount, left = job.rows - row, pitch = job.bytes(job.cols);
  if (left <= 0) return;
  const uint8_t* from = job.from + row * pitch + place.col * kBits / 8;
  uint32_t words[kSectorBytes / 4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    uint32_t element = i < left ? *reinterpret_cast<const Loaded*>(from + i * pitch) : 0;
    if (kBits == 4) element = element >> 4 * (place.col % 2) & 0xF;
    words[i * kBits / 32] |= element << i * kBits % 32;
  }
  store_bytes(job.to + place.col * job.bytes(job.rows) + place.run * kSectorBytes, words,
              job.bytes(left));
}

__global__ void __launch_bounds__(kOperandThreads)
    transpose_kernel(const __grid_constant__ Transposition job) {
  const Place place(job.cols);
  if (job.bits == 4) transpose_sector<4>(job, place);
  if (job.bits == 8) transpose_sector<8>(job, place);
  if (job.bits == 16) transpose_sector<16>(job, place);
  if (job.bits == 32) transpose_sector<32>(job, place);
}

// One thread block for each tile.
__global__ void __launch_bounds__(kOperandThreads)
    swizzle_kernel(const __grid_constant__ Swizzle job) {
  static_assert(kOperandThreads == 128);
  const int64_t tile = blockIdx.x, down = tile / job.across();
  reinterpret_cast<uint32_t*>(job.to)[tile * 128 + threadIdx.x] =
      job.word(down * 128, (tile - down * job.across()) * 4, threadIdx.x);
}

}  // namespace fp8comm::cuda
