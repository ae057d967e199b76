// The loops for AVX-512 (F, BW, DQ and VL).
#ifndef __clang__
// GCC 12 warns of the lanes that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#define FP8COMM_VECTOR_BYTES 64
#include "cpu/vector_loops.h"

namespace fp8comm::cpu {
namespace {

constexpr Ints kEvenLanes = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
constexpr Shorts kShortLanes = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                                16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

Floats load_bfloat16(const uint8_t* from) {
  const __m512i shorts = _mm512_castsi256_si512(load<__m256i>(from));
  return Floats(_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, __m512i(kShortLanes >> 1), shorts));
}

Ints load_signed_bytes(const uint8_t* from) {
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

Shorts load_signed_bytes_as_shorts(const uint8_t* from) {
  return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

Floats load_float16(const uint8_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

Ints load_nibbles(const uint8_t* from) {
  constexpr Ints kShifts = {0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
  const __m512i words =
      _mm512_mask_set1_epi32(__m512i(splat(load<int32_t>(from))), 0xFF00, load<int32_t>(from + 4));
  return Ints(words) >> kShifts;
}

Floats load_e2m1(const uint8_t* from) {
  return shuffle_lanes(load<Floats>(kE2M1Values), load_nibbles(from));
}

void store_nibbles(uint8_t* to, Bytes nibbles) {
  store(to,
        _mm512_cvtepi16_epi8(_mm512_maddubs_epi16(__m512i(nibbles), _mm512_set1_epi16(0x1001))));
}

void store_crumbs(uint8_t* to, Bytes crumbs) {
  const __m512i nibbles = _mm512_maddubs_epi16(__m512i(crumbs), _mm512_set1_epi16(0x0401));
  store(to, _mm512_cvtepi32_epi8(_mm512_madd_epi16(nibbles, _mm512_set1_epi32(0x00100001))));
}

Pair widen_shorts(SignedShorts shorts) {
  const auto widen = [](__m256i half) { return _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(half)); };
  return {widen(_mm512_castsi512_si256(__m512i(shorts))),
          widen(_mm512_extracti64x4_epi64(__m512i(shorts), 1))};
}

Ints floor_ints(Floats values) {
  return Ints(_mm512_cvt_roundps_epi32(values, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC));
}

Pair widen_float16(Shorts halves) {
  return {_mm512_cvtph_ps(_mm512_castsi512_si256(__m512i(halves))),
          _mm512_cvtph_ps(_mm512_extracti64x4_epi64(__m512i(halves), 1))};
}

Shorts narrow_to_float16(Pair values) {
  const __m256i first = _mm512_cvtps_ph(values.first, _MM_FROUND_TO_NEAREST_INT);
  const __m256i second = _mm512_cvtps_ph(values.second, _MM_FROUND_TO_NEAREST_INT);
  return Shorts(_mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1));
}

Shorts narrow_to_bfloat16(Pair values) {
  const __m512i a = __m512i(values.first), b = __m512i(values.second);
  const Shorts dropped = Shorts(_mm512_permutex2var_epi16(a, __m512i(kShortLanes * 2), b));
  return round_halves(high_halves(values), dropped);
}

Shorts high_halves(Pair values) {
  const __m512i a = __m512i(values.first), b = __m512i(values.second);
  return Shorts(_mm512_permutex2var_epi16(a, __m512i(kShortLanes * 2 + 1), b));
}

Ints even_lanes(Ints a, Ints b) {
  return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(kEvenLanes), __m512i(b)));
}

Ints odd_lanes(Ints a, Ints b) {
  return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(kEvenLanes + 1), __m512i(b)));
}

Fold fold(Ints a, Ints b, int) { return {even_lanes(a, b), odd_lanes(a, b)}; }

uint64_t top_bits(Bytes bytes) { return _mm512_movepi8_mask(__m512i(bytes)); }

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

Ints add_halves(Ints lanes, int weight) {
  return Ints(_mm512_madd_epi16(__m512i(lanes), __m512i(splat(1 << 16 | weight))));
}

Ints thirds_of_high_halves(Ints lanes) {
  return Ints(_mm512_mulhi_epu16(__m512i(lanes), __m512i(splat(0x5556 << 16))));
}

Ints multiply_pairs(SignedShorts a, SignedShorts b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

Floats shuffle_lanes(Floats values, Ints order) {
  return _mm512_permutexvar_ps(__m512i(order), values);
}

SignedShorts saturate(Ints a, Ints b) {
  return SignedShorts(_mm512_packs_epi32(__m512i(a), __m512i(b)));
}

Bytes saturate(SignedShorts a, SignedShorts b) {
  return Bytes(_mm512_packs_epi16(__m512i(a), __m512i(b)));
}

Bytes restore_order(Bytes bytes) {
  constexpr Ints kOrder = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bytes(_mm512_permutexvar_epi32(__m512i(kOrder), __m512i(bytes)));
}

Bytes restore_order_of_shorts(Bytes bytes) {
  constexpr __m512i kOrder = {0, 2, 4, 6, 1, 3, 5, 7};
  return Bytes(_mm512_permutexvar_epi64(kOrder, __m512i(bytes)));
}

Pair unpack_bfloat16(Shorts values) {
  return {Floats(_mm512_unpacklo_epi16(__m512i{}, __m512i(values))),
          Floats(_mm512_unpackhi_epi16(__m512i{}, __m512i(values)))};
}

Floats unpack_factors(float first, float second) {
  return Floats(_mm512_mask_set1_epi32(__m512i(splat(first)), 0xFF00, to_bits(second)));
}

}  // namespace

const Loops kAvx512Loops = kLoops;

}  // namespace fp8comm::cpu
