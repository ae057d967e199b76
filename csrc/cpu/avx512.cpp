// The loops for AVX-512 (F, BW, DQ and VL).
#include <immintrin.h>

#define FP8COMM_VECTOR_BYTES 64
#include "cpu/vector_loops.h"

namespace fp8comm::cpu {
namespace {

constexpr Ints kEvenLanes = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};

Ints load_unsigned_shorts(const uint8_t* from) {
  return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from)));
}

Ints load_signed_bytes(const uint8_t* from) {
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

Shorts load_signed_bytes_as_shorts(const uint8_t* from) {
  return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

Floats load_float16(const uint8_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

Floats load_e2m1(const uint8_t* from) {
  constexpr Ints kShifts = {0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
  const __m512i words =
      _mm512_mask_set1_epi32(__m512i(splat(load<int32_t>(from))), 0xFF00, load<int32_t>(from + 4));
  return _mm512_permutexvar_ps(__m512i(Ints(words) >> kShifts), load<Floats>(kE2M1Values));
}

void store_low_bytes(uint8_t* to, Shorts shorts) {
  store(to, _mm512_cvtepi16_epi8(__m512i(shorts)));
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

Shorts high_halves(Words a, Words b) {
  constexpr Shorts kOdd = {1,  3,  5,  7,  9,  11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31,
                           33, 35, 37, 39, 41, 43, 45, 47, 49, 51, 53, 55, 57, 59, 61, 63};
  return Shorts(_mm512_permutex2var_epi16(__m512i(a), __m512i(kOdd), __m512i(b)));
}

Bytes saturate_to_bytes(Ints a, Ints b, Ints c, Ints d) {
  constexpr Ints kOrder = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i packed = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)),
                                            _mm512_packs_epi32(__m512i(c), __m512i(d)));
  return Bytes(_mm512_permutexvar_epi32(__m512i(kOrder), packed));
}

Ints even_lanes(Ints a, Ints b) {
  return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(kEvenLanes), __m512i(b)));
}

Ints odd_lanes(Ints a, Ints b) {
  return Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(kEvenLanes + 1), __m512i(b)));
}

}  // namespace

const Loops kAvx512Loops = kLoops;

}  // namespace fp8comm::cpu
