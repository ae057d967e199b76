// The loops for AVX2, with F16C and FMA.
#include <immintrin.h>

#define FP8COMM_VECTOR_BYTES 32
#include "cpu/vector_loops.h"

namespace fp8comm::cpu {
namespace {

// AVX2 packs and shuffles each half of a vector by itself, which swaps the middle quarters.
template <typename V>
FP8COMM_INLINE __m256i in_order(V halves) {
  return _mm256_permute4x64_epi64(__m256i(halves), _MM_SHUFFLE(3, 1, 2, 0));
}

// In each 16 bytes, the words' low halves and then their high halves.
FP8COMM_INLINE __m256i sort_halves(Words words) {
  constexpr Bytes kOrder = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,
                            0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  return _mm256_shuffle_epi8(__m256i(words), __m256i(kOrder));
}

Floats load_bfloat16(const uint8_t* from) {
  // Bytes 2i and 2i + 1 go to the top of lane i; an index with its sign set selects zero.
  constexpr Words kOrder = Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(from));
  return Floats(_mm256_shuffle_epi8(twice, __m256i(kOrder)));
}

Ints load_signed_bytes(const uint8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

Shorts load_signed_bytes_as_shorts(const uint8_t* from) {
  return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

Floats load_float16(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

Ints load_nibbles(const uint8_t* from) { return splat(load<int32_t>(from)) >> lane_numbers() * 4; }

Floats load_e2m1(const uint8_t* from) {
  constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7};
  const Words codes = Words(load_nibbles(from));
  // The shifted code brings the sign, and the table holds the rest of it to cancel that.
  const Words sizes = load<Words>(kE2M1Values) ^ kLane << 28;
  return Floats(Words(shuffle_lanes(Floats(sizes), Ints(codes))) ^ codes << 28);
}

void store_nibbles(uint8_t* to, Bytes nibbles) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(nibbles), _mm256_set1_epi16(0x1001));
  store(to, _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}

void store_crumbs(uint8_t* to, Bytes crumbs) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(crumbs), _mm256_set1_epi16(0x0401));
  const __m128i nibbles =
      _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
  const __m128i quads = _mm_maddubs_epi16(nibbles, _mm_set1_epi16(0x1001));
  store(to, _mm_cvtsi128_si64(_mm_packus_epi16(quads, quads)));
}

Pair widen_shorts(SignedShorts shorts) {
  const auto widen = [](__m128i half) { return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(half)); };
  return {widen(_mm256_castsi256_si128(__m256i(shorts))),
          widen(_mm256_extracti128_si256(__m256i(shorts), 1))};
}

Ints floor_ints(Floats values) { return Ints(_mm256_cvttps_epi32(_mm256_floor_ps(values))); }

Pair widen_float16(Shorts halves) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves))),
          _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1))};
}

Shorts narrow_to_float16(Pair values) {
  return Shorts(_mm256_setr_m128i(_mm256_cvtps_ph(values.first, _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(values.second, _MM_FROUND_TO_NEAREST_INT)));
}

Shorts narrow_to_bfloat16(Pair values) {
  const __m256i a = sort_halves(Words(values.first)), b = sort_halves(Words(values.second));
  const __m256i kept = _mm256_unpackhi_epi64(a, b), dropped = _mm256_unpacklo_epi64(a, b);
  // As `round_halves`, for lack of unsigned comparisons: the average's top bit is the sum's carry.
  const __m256i bias = __m256i((Shorts(kept) & 1) | 0x7FFE);
  const Shorts carry = Shorts(_mm256_avg_epu16(dropped, bias)) >> 15;
  return Shorts(in_order(Shorts(kept) + carry));
}

Shorts high_halves(Pair values) {
  const __m256i a = sort_halves(Words(values.first)), b = sort_halves(Words(values.second));
  return Shorts(in_order(_mm256_unpackhi_epi64(a, b)));
}

Ints even_lanes(Ints a, Ints b) {
  return Ints(in_order(_mm256_shuffle_ps(Floats(a), Floats(b), _MM_SHUFFLE(2, 0, 2, 0))));
}

Ints odd_lanes(Ints a, Ints b) {
  return Ints(in_order(_mm256_shuffle_ps(Floats(a), Floats(b), _MM_SHUFFLE(3, 1, 3, 1))));
}

// Only the last level crosses the halves of a vector, which is slow.
Fold fold(Ints a, Ints b, int leaves) {
  if (leaves == kLanes) {
    return {Ints(_mm256_blend_epi32(__m256i(a), __m256i(b), 0xF0)),
            Ints(_mm256_permute2x128_si256(__m256i(a), __m256i(b), 0x21))};
  }
  return {Ints(_mm256_shuffle_ps(Floats(a), Floats(b), _MM_SHUFFLE(2, 0, 2, 0))),
          Ints(_mm256_shuffle_ps(Floats(a), Floats(b), _MM_SHUFFLE(3, 1, 3, 1)))};
}

uint64_t top_bits(Bytes bytes) {
  return static_cast<uint32_t>(_mm256_movemask_epi8(__m256i(bytes)));
}

Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

Ints add_halves(Ints lanes, int weight) {
  return Ints(_mm256_madd_epi16(__m256i(lanes), __m256i(splat(1 << 16 | weight))));
}

Ints thirds_of_high_halves(Ints lanes) {
  return Ints(_mm256_mulhi_epu16(__m256i(lanes), __m256i(splat(0x5556 << 16))));
}

Ints multiply_pairs(SignedShorts a, SignedShorts b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

Floats shuffle_lanes(Floats values, Ints order) {
  return _mm256_permutevar8x32_ps(values, __m256i(order));
}

SignedShorts saturate(Ints a, Ints b) {
  return SignedShorts(_mm256_packs_epi32(__m256i(a), __m256i(b)));
}

Bytes saturate(SignedShorts a, SignedShorts b) {
  return Bytes(_mm256_packs_epi16(__m256i(a), __m256i(b)));
}

Bytes restore_order(Bytes bytes) {
  return Bytes(_mm256_permutevar8x32_epi32(__m256i(bytes), __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7})));
}

Bytes restore_order_of_shorts(Bytes bytes) { return Bytes(in_order(bytes)); }

Pair unpack_bfloat16(Shorts values) {
  return {Floats(_mm256_unpacklo_epi16(__m256i{}, __m256i(values))),
          Floats(_mm256_unpackhi_epi16(__m256i{}, __m256i(values)))};
}

Floats unpack_factors(float first, float) { return splat(first); }

}  // namespace

const Loops kAvx2Loops = kLoops;

}  // namespace fp8comm::cpu
