// The inner loops, which exist once per instruction set. They see only dense arrays of any
// alignment; tables, edges and threads are the callers' business.
#pragma once

#include <cstdint>

#include "codec/changes.h"
#include "codec/scales.h"

namespace fp8comm::cpu {

// Loops get at most this many elements at a time, so that a second pass finds them in L1.
constexpr int kPatchSize = 4096;
// Four of the widest vectors: the elements that fill one vector with codes.
constexpr int kStep = 64;
// A granule is a run of 2^shift elements, from 1 to 128, that all lie in one block. Those below
// 2^kCoarseShift are fine: they come from short rows, and a vector may hold several.
constexpr int kCoarseShift = 4;
constexpr int kMaxShift = 7;
constexpr int kMaxGranules = 1024;

struct Values {
  const uint8_t* bytes;
  DType dtype;
};

// Element i is multiplied by factors[i >> shift]. Those that encode are never negative.
struct Factors {
  static constexpr int kShared = 30;
  const float* factors;
  int shift;

  FP8COMM_INLINE bool are_fine() const { return shift < kCoarseShift; }
};

// Of a sum: codes with their factors or, without `dec.factors`, plain values.
struct Term {
  Values values;
  Factors dec;
};

// A longer sum is carried through memory.
constexpr int kMaxTerms = 4;

// Becomes `(terms[0] + terms[1] + ...) * factor / divisor`.
struct Sum {
  Term terms[kMaxTerms];
  int num_terms = 0;
  float factor = 1.0f;
  float divisor = 1.0f;
};

// All that a block's scale depends on, besides its amax.
struct ScaleRule {
  Codec codec;
  NvTensorScale tensor;
  bool stochastic;
};

// Some rows of a matrix, `pitch` bytes apart.
struct Rows {
  const uint8_t* first;
  int64_t pitch;
  int count;
};

// At most kBandRows rows, whose blocks run down their columns.
constexpr int kBandRows = 128;
struct Band {
  Rows rows;
  DType dtype;
  int cols;
  const float* enc;  // For each `block` rows, a factor for each column.
  int block;
  uint8_t* codes;  // Those of each column, `codes_pitch` bytes apart.
  int64_t codes_pitch;
  Rows coming;  // As many columns, which are fetched meanwhile.
};

constexpr int kSpareIndices = 4;  // `find_unequal` may write so many past its last.

struct Loops {
  // Any count.
  void (*widen)(Values in, int count, float* out);
  void (*accumulate)(Values in, int count, float weight, float* sum);
  void (*narrow)(const float* in, int count, DType dtype, uint8_t* out);
  void (*zero_nonfinite)(const float* in, int count, float* out);
  void (*clamp_finite)(float* values, int count, float limit);
  // Turns `decoded` into what it misses of `values`; 0 where that is not finite in `dtype`.
  void (*keep_loss)(const float* values, int count, DType dtype, float* decoded);
  // `in - base`, rounded to their dtype.
  void (*subtract)(Values in, const uint8_t* base, int count, float* out);
  // Writes `base + in` to both `base` and `out`. All have one dtype.
  void (*add_to_base)(Values in, int count, uint8_t* base, uint8_t* out);
  // The two sums of a `RowComparison`.
  void (*sum_squares)(Values in, Values snapshot, int count, float* squares);
  void (*roll_dice)(uint64_t key, uint64_t index, int count, float* dice);
  // Copies rows to another pitch, in bytes. They are cut short, or filled up with zeros.
  void (*repitch)(const uint8_t* from, int64_t from_pitch, int64_t rows, uint8_t* to,
                  int64_t to_pitch);

  // A count of blocks.
  void (*raise)(const uint32_t* amax, int count, uint32_t* largest);
  void (*choose_scales)(const ScaleRule& rule, const uint32_t* amax, int count, uint8_t* stored,
                        float* enc);
  void (*read_scales)(const ScaleRule& rule, const uint8_t* stored, int count, float* dec);

  // A multiple of kPatchSize. Returns the `magnitude_bits` of the largest, NaN and Inf included.
  uint32_t (*find_largest)(Values in, int64_t count);

  // A multiple of kStep and of the granule.
  //
  // Writes the `magnitude_bits` of each granule's largest value, NaN and Inf included, in whole
  // vectors. Returns the largest of all.
  uint32_t (*measure)(Values in, int count, int shift, uint32_t* amax);
  // Turns each die into the scaled value that it rounds to. Like `encode`, needs finite values.
  void (*snap)(Element element, const float* in, int count, Factors enc, float* dice);
  // Meanwhile fetches the input that lies `ahead` elements on.
  void (*encode)(Element element, Values in, int count, int ahead, Factors enc, uint8_t* codes);
  void (*decode)(Element element, const uint8_t* codes, int count, Factors dec, DType dtype,
                 uint8_t* out);
  // `out` may be one of the terms.
  void (*add_up)(Element element, const Sum& sum, int count, DType dtype, uint8_t* out);

  // Whole blocks of a rotated format. As `measure` does, encoding reports the largest magnitude of
  // each block after its rotation, and of all. A block with a NaN or Inf must be encoded again.
  uint32_t (*encode_rotated)(Element element, Values in, int count, uint8_t* codes, uint8_t* scales,
                             uint32_t* amax);
  void (*decode_rotated)(Element element, const uint8_t* codes, const uint8_t* scales, int count,
                         DType dtype, uint8_t* out);

  // Elements of 4, 8, 16 or 32 bits. `rows` and `row_bytes` are multiples of kStep.
  void (*transpose)(int bits, const uint8_t* from, int64_t from_pitch, int rows, int row_bytes,
                    uint8_t* to, int64_t to_pitch);

  // A multiple of kStep columns. As `measure`, but for each column. Also copies the rows, if asked.
  uint32_t (*measure_columns)(Rows rows, DType dtype, int cols, uint32_t* amax, uint8_t* copy,
                              int64_t copy_pitch);
  // Needs finite values.
  void (*encode_columns)(Element element, const Band& band);

  // A multiple of kStep words. Counts those that differ, and lists them if asked. With a cast, it
  // leaves all the cast words in `cast`.
  int (*find_unequal)(const Comparison& words, uint8_t* cast, uint16_t* indices);
  // Any count: of words of four bytes, and of the words in `before` that differ from `after`.
  uint32_t (*checksum)(const uint8_t* bytes, int words);
  uint32_t (*checksum_replaced)(int width, const uint8_t* before, const uint8_t* after, int first,
                                int count);
  // Adds to the applier's sums, for the words at `indices`.
  void (*sum_changes)(const uint16_t* indices, const uint32_t* before, const uint32_t* after,
                      int count, Applier& applier);
};

extern const Loops kAvx512Loops, kAvx2Loops, kPortableLoops;

}  // namespace fp8comm::cpu
