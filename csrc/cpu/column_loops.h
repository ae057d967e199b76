// The loops for blocks that run down the columns. They work across the columns, so no lanes meet,
// and transpose only the codes.
#pragma once

#include "cpu/encode_loops.h"
#include "cpu/transposing_loops.h"

namespace fp8comm::cpu {
namespace {

template <bool kShorts>
uint32_t measure_down(Rows rows, DType dtype, int cols, uint32_t* amax, uint8_t* copy,
                      int64_t copy_pitch) {
  constexpr int kSize = kShorts ? 2 : 4, kAtOnce = 4;
  constexpr int32_t kMagnitude = kShorts ? 0x7FFF7FFF : 0x7FFFFFFF;
  // Until they are widened, the largest values lie at the end of `amax`.
  const int bytes = cols * kSize;
  uint8_t* const largest = reinterpret_cast<uint8_t*>(amax + cols) - bytes;
  memset(largest, 0, bytes);
  for (int first = 0; first < rows.count; first += kAtOnce) {
    int64_t row[kAtOnce];
    for (int i = 0; i < kAtOnce; ++i) row[i] = min(first + i, rows.count - 1);
    for (int at = 0; at < bytes; at += kVectorBytes) {
      Ints sizes = load<Ints>(largest + at);
#pragma GCC unroll 4
      for (int i = 0; i < kAtOnce; ++i) {
        const uint8_t* const from = rows.first + row[i] * rows.pitch + at;
        const Ints values = load<Ints>(from);
        if (copy) store(copy + row[i] * copy_pitch + at, values);
        if (!copy) prefetch(from, 1, 2 * kAtOnce * rows.pitch);
        sizes = larger<kShorts>(sizes, values & kMagnitude);
      }
      store(largest + at, sizes);
    }
  }
  Ints overall = {};
  for (int col = 0; col < cols; col += kLanes) {
    const uint8_t* const from = largest + col * kSize;
    const Ints sizes = !kShorts                   ? load<Ints>(from)
                       : dtype == DType::kFloat16 ? Ints(load_float16(from))
                                                  : Ints(load_bfloat16(from));
    store(amax + col, sizes);
    overall = max(overall, sizes);
  }
  return largest_lane(overall);
}

uint32_t measure_columns(Rows rows, DType dtype, int cols, uint32_t* amax, uint8_t* copy,
                         int64_t copy_pitch) {
  return dtype == DType::kFloat32 ? measure_down<false>(rows, dtype, cols, amax, copy, copy_pitch)
                                  : measure_down<true>(rows, dtype, cols, amax, copy, copy_pitch);
}

// A strip is as many columns as a vector has bytes. Its lanes need be in no order, since each ends
// up in a row of its own; for bfloat16 it is cheapest to part the even columns from the odd.
template <DType kDType>
FP8COMM_INLINE Pair in_strip_order(Ints a, Ints b) {
  if constexpr (kDType != DType::kBFloat16) return {Floats(a), Floats(b)};
  return {Floats(even_lanes(a, b)), Floats(odd_lanes(a, b))};
}

template <Element kElement, DType kDType>
FP8COMM_INLINE Rounded round_strip(const uint8_t* from, const Quad& enc) {
  struct Half {
    SignedShorts codes, signs;
  };
  const auto half = [](const uint8_t* at, Pair factors) -> Half {
    if constexpr (kDType == DType::kBFloat16) {
      const Ints odd = load<Ints>(at), even = Ints(Words(odd) << 16);
      const Pair sizes = {Floats(even & INT32_MAX), Floats(odd & 0x7FFF0000)};
      return {
          round_to_codes<kElement>({sizes.first * factors.first, sizes.second * factors.second}),
          saturate(even, odd)};
    } else {
      const Floats a = load_values<kDType>(at),
                   b = load_values<kDType>(at + kLanes * item_size(kDType));
      const Pair sizes = {Floats(magnitudes(a)) * factors.first,
                          Floats(magnitudes(b)) * factors.second};
      return {round_to_codes<kElement>(sizes), saturate(Ints(a), Ints(b))};
    }
  };
  const Half front = half(from, enc.front),
             back = half(from + 2 * kLanes * item_size(kDType), enc.back);
  return {front.codes, back.codes, saturate(front.signs, back.signs)};
}

template <Element kElement, DType kDType>
FP8COMM_LOOP void encode_band(const Band band) {
  constexpr int kSize = item_size(kDType), kStripBytes = kVectorBytes * kSize;
  constexpr int kRun = 16;  // Rows that lie in one block, whatever the format.
  constexpr int kPitch = code_bytes<kElement>(kBandRows);
  const auto narrowed = [](Ints first) {
    const Pair pair = in_strip_order<kDType>(first, first + kLanes);
    return saturate(Ints(pair.first), Ints(pair.second));
  };
  const Bytes columns = saturate(narrowed(lane_numbers()), narrowed(lane_numbers() + 2 * kLanes));
  const int rows = band.rows.count,
            out_bytes = code_bytes<kElement>(rows + (kElement == Element::kE2M1));
  Bytes codes[kBandRows] = {};
  alignas(64) uint8_t turned[kVectorBytes * kPitch];
  // Where the next fetch starts. Fetches go along the rows, which memory serves fastest.
  const uint8_t* coming = band.coming.first;
  int coming_at = 0;

  for (int col = 0; col < band.cols; col += kVectorBytes) {
    uint8_t* const out = band.codes + col * band.codes_pitch;
    const float* at = band.enc + col;
    for (int first = 0; first < rows; first += kRun) {
      const auto factors = [&](int i) {
        return in_strip_order<kDType>(load<Ints>(at + i * kLanes),
                                      load<Ints>(at + (i + 1) * kLanes));
      };
      const Quad enc = {factors(0), factors(2)};
      if (((first + kRun) & (band.block - 1)) == 0) at += band.cols;
      for (int i = 0; i < kVectorBytes * kRun / kBandRows; ++i) {
        prefetch(out + (first * kVectorBytes / kBandRows + i) * band.codes_pitch, kPitch, 0);
      }
      const uint8_t* const from = band.rows.first + first * band.rows.pitch + col * kSize;
      const auto start = [&](int64_t i) {
        prefetch<2>(coming + coming_at, kStripBytes, i * kStripBytes);
        return round_strip<kElement, kDType>(from + i * band.rows.pitch, enc);
      };
      pipeline(min(kRun, rows - first), 1, start, [&](int64_t i, Rounded rounded) {
        codes[first + i] = finish_codes<kElement>(rounded);
      });
      if ((coming_at += kRun * kStripBytes) >= band.cols * kSize)
        coming += band.coming.pitch, coming_at = 0;
    }
    const auto row = [&](int i, int) {
      if constexpr (kElement != Element::kE2M1) return codes[i];
      return codes[2 * i] | Bytes(Shorts(codes[2 * i + 1]) << 4);
    };
    transpose_rows<1>(row, kPitch, kVectorBytes, turned, kPitch);
    for (int lane = 0; lane < kVectorBytes; ++lane) {
      uint8_t* const to = out + columns[lane] * band.codes_pitch;
      if (out_bytes < kPitch) memcpy(to, turned + lane * kPitch, out_bytes);
      for (int at = 0; at < kPitch && out_bytes == kPitch; at += kVectorBytes) {
        store(to + at, load<Bytes>(turned + lane * kPitch + at));
      }
    }
  }
}

void encode_columns(Element code_type, const Band& band) {
  with_element(code_type, [&](auto element) {
    with_dtype(band.dtype,
               [&](auto dtype) { encode_band<decltype(element){}, decltype(dtype){}>(band); });
  });
}

}  // namespace
}  // namespace fp8comm::cpu
