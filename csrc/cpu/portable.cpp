// The loops for any little-endian processor, in 16-byte vectors such as SSE2's and NEON's.
#define FP8COMM_VECTOR_BYTES 16
#include "cpu/vector_loops.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "messages are little-endian");

namespace fp8comm::cpu {
namespace {

using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));

// Each of the first lanes twice, which leaves it in the high half of a lane twice as wide.
FP8COMM_INLINE Shorts doubled(Bytes b) {
  return Shorts(FP8COMM_SHUFFLE(b, b, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7));
}

FP8COMM_INLINE Words doubled(Shorts s) {
  return Words(FP8COMM_SHUFFLE(s, s, 0, 0, 1, 1, 2, 2, 3, 3));
}

FP8COMM_INLINE Bytes low_bytes(Bytes a, Bytes b) {
  return FP8COMM_SHUFFLE(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

FP8COMM_INLINE Shorts low_halves(Words a, Words b) {
  const Shorts first = Shorts(a), second = Shorts(b);
  return FP8COMM_SHUFFLE(first, second, 0, 2, 4, 6, 8, 10, 12, 14);
}

FP8COMM_INLINE Floats widen_halves(Ints halves) {
  const Words signs = Words(halves & 0x8000) << 16;
  return Floats(Words(widen_float16_magnitudes(halves & 0x7FFF)) | signs);
}

// As the scalar round_magnitude.
template <int kMantissa, int kMinExponent>
FP8COMM_INLINE Ints round_magnitudes(Ints sizes) {
  constexpr int kDropped = 23 - kMantissa;
  constexpr int32_t kSmallestNormal = (kMinExponent + 127) << 23;
  const Ints exponent = max(sizes & int32_t{kInfBits}, splat(kSmallestNormal));
  const Ints anchor = exponent + (kDropped << 23);
  return Ints(Floats(sizes) + Floats(anchor)) - anchor + ((exponent - kSmallestNormal) >> kDropped);
}

// In the high half of each lane.
FP8COMM_INLINE Words round_to_float16(Floats values) {
  const Ints sizes = magnitudes(values);
  const Ints codes = round_magnitudes<10, -14>(min(sizes, Ints(splat(65536.0f))));
  return Words(sizes > int32_t{kInfBits} ? splat(0x7FFF) : codes) << 16 |
         (Words(values) & kSignBit);
}

Floats load_bfloat16(const uint8_t* from) {
  return Floats(doubled(Shorts(Longs{load<uint64_t>(from)})) << 16);
}

Ints load_signed_bytes(const uint8_t* from) {
  return Ints(doubled(doubled(Bytes(Words{load<uint32_t>(from)})))) >> 24;
}

Shorts load_signed_bytes_as_shorts(const uint8_t* from) {
  return Shorts(SignedShorts(doubled(Bytes(Longs{load<uint64_t>(from)}))) >> 8);
}

Floats load_float16(const uint8_t* from) {
  return widen_halves(Ints(doubled(Shorts(Longs{load<uint64_t>(from)}))));
}

Ints load_nibbles(const uint8_t* from) {
  return Ints{from[0], from[0] >> 4, from[1], from[1] >> 4};
}

Floats load_e2m1(const uint8_t* from) {
  return Floats{kE2M1Values[from[0] & 15], kE2M1Values[from[0] >> 4], kE2M1Values[from[1] & 15],
                kE2M1Values[from[1] >> 4]};
}

void store_nibbles(uint8_t* to, Bytes nibbles) {
  const Bytes pairs = Bytes(Shorts(nibbles) | Shorts(nibbles) >> 4);
  store(to, Longs(low_bytes(pairs, pairs))[0]);
}

void store_crumbs(uint8_t* to, Bytes crumbs) {
  const Shorts nibbles = Shorts(crumbs) | Shorts(crumbs) >> 6;
  const Bytes pairs = low_bytes(Bytes(nibbles), Bytes(nibbles));
  const Bytes quads = Bytes(Shorts(pairs) | Shorts(pairs) >> 4);
  store(to, Words(low_bytes(quads, quads))[0]);
}

Pair widen_shorts(SignedShorts shorts) {
  const Pair high = unpack_bfloat16(Shorts(shorts));
  return {__builtin_convertvector(Ints(high.first) >> 16, Floats),
          __builtin_convertvector(Ints(high.second) >> 16, Floats)};
}

Ints floor_ints(Floats values) {
  const Ints truncated = __builtin_convertvector(values == values ? values : Floats{}, Ints);
  return truncated + (values < __builtin_convertvector(truncated, Floats));
}

Pair widen_float16(Shorts halves) {
  const Words second = Words(FP8COMM_SHUFFLE(halves, halves, 4, 4, 5, 5, 6, 6, 7, 7));
  return {widen_halves(Ints(doubled(halves))), widen_halves(Ints(second))};
}

Shorts narrow_to_float16(Pair values) {
  return high_halves(
      {Floats(round_to_float16(values.first)), Floats(round_to_float16(values.second))});
}

Shorts narrow_to_bfloat16(Pair values) {
  return round_halves(high_halves(values), low_halves(Words(values.first), Words(values.second)));
}

Shorts high_halves(Pair values) {
  const Shorts first = Shorts(values.first), second = Shorts(values.second);
  return FP8COMM_SHUFFLE(first, second, 1, 3, 5, 7, 9, 11, 13, 15);
}

Ints even_lanes(Ints a, Ints b) { return FP8COMM_SHUFFLE(a, b, 0, 2, 4, 6); }
Ints odd_lanes(Ints a, Ints b) { return FP8COMM_SHUFFLE(a, b, 1, 3, 5, 7); }

Fold fold(Ints a, Ints b, int) { return {even_lanes(a, b), odd_lanes(a, b)}; }

// Each byte keeps a bit of its own, and the product adds eight bytes up in its highest.
uint64_t top_bits(Bytes bytes) {
  const Longs bits = Longs(bytes) & 0x8040201008040201;
  return bits[0] * 0x0101010101010101 >> 56 | bits[1] * 0x0101010101010101 >> 56 << 8;
}

Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

Ints add_halves(Ints lanes, int weight) {
  return (lanes >> 16) + (Ints(Words(lanes) << 16) >> 16) * weight;
}

Ints thirds_of_high_halves(Ints lanes) { return Ints(Shorts(lanes) / 3) & ~0xFFFF; }

Ints multiply_pairs(SignedShorts a, SignedShorts b) {
  const auto low = [](SignedShorts v) { return Ints(Words(v) << 16) >> 16; };
  return low(a) * low(b) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

Floats shuffle_lanes(Floats values, Ints order) {
  return Floats{values[order[0]], values[order[1]], values[order[2]], values[order[3]]};
}

SignedShorts saturate(Ints a, Ints b) {
  const auto fit = [](Ints v) { return Words(max(splat(INT16_MIN), min(splat(INT16_MAX), v))); };
  return SignedShorts(low_halves(fit(a), fit(b)));
}

Bytes saturate(SignedShorts a, SignedShorts b) {
  constexpr SignedShorts kZero = {};
  const auto fit = [=](SignedShorts v) { return Bytes(max(kZero - 128, min(kZero + 127, v))); };
  return low_bytes(fit(a), fit(b));
}

Bytes restore_order(Bytes bytes) { return bytes; }
Bytes restore_order_of_shorts(Bytes bytes) { return bytes; }

Pair unpack_bfloat16(Shorts values) {
  const Shorts zeros = {};
  return {Floats(FP8COMM_SHUFFLE(zeros, values, 0, 8, 1, 9, 2, 10, 3, 11)),
          Floats(FP8COMM_SHUFFLE(zeros, values, 4, 12, 5, 13, 6, 14, 7, 15))};
}

Floats unpack_factors(float first, float) { return splat(first); }

}  // namespace

const Loops kPortableLoops = kLoops;

}  // namespace fp8comm::cpu
