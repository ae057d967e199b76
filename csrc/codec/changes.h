// The record of the words that changed in one span, and the jobs that write and read it.
// docs/weight_sync.md specifies the bytes, and fp8comm/kernels/changes builds the lists.
#pragma once

#include "codec/stochastic.h"

namespace fp8comm {

constexpr int kSpanWords = 1 << 15;
constexpr int kPageWords = 256;     // What one byte can tell apart.
constexpr int kWholeSpan = 0xFFFF;  // In place of a number of changes.
constexpr int kMaxWindowDims = 8;

// One word's part of a checksum. At one index, different words have different terms.
FP8COMM_INLINE uint32_t checksum_term(uint32_t index, uint32_t word) {
  return mix(word + (index + 1) * 0x9E3779B9u);
}

// The same for the words that a receiver holds. Leaving zeros out tells which spans are blank.
FP8COMM_INLINE uint32_t held_term(uint32_t index, uint32_t word) {
  return word == 0 ? 0 : checksum_term(index, word);
}

// Words have 1, 2 or 4 bytes, and are aligned.
FP8COMM_INLINE uint32_t read_word(const uint8_t* from, int width) {
  if (width == 2) return *reinterpret_cast<const uint16_t*>(from);
  return width == 4 ? *reinterpret_cast<const uint32_t*>(from) : *from;
}

FP8COMM_INLINE void write_word(uint8_t* to, int width, uint32_t word) {
  if (width == 1) *to = word;
  if (width == 2) *reinterpret_cast<uint16_t*>(to) = word;
  if (width == 4) *reinterpret_cast<uint32_t*>(to) = word;
}

// The difference as a signed byte; or 0, which says that the new word follows in full.
FP8COMM_INLINE uint8_t step_between(uint32_t before, uint32_t after, int width) {
  const int unused = 32 - 8 * width;
  const int32_t step = static_cast<int32_t>((after - before) << unused) >> unused;
  return step == static_cast<int8_t>(step) ? step : 0;
}

FP8COMM_INLINE uint32_t after_step(uint32_t before, int step, int width) {
  return (before + step) & ~0u >> (32 - 8 * width);
}

// Where a record's sections lie: a pair of bytes for each change, the escaped words, and the marks.
struct Record {
  int length, width, changes, escapes;

  FP8COMM_INLINE bool is_whole() const { return changes == kWholeSpan; }
  FP8COMM_INLINE int escapes_at() const { return 2 * changes; }
  FP8COMM_INLINE int marks_at() const { return escapes_at() + escapes * width; }
  FP8COMM_INLINE int mark_bytes() const {
    return changes == 0 ? 0 : (changes + (length + kPageWords - 1) / kPageWords + 7) / 8;
  }
  FP8COMM_INLINE int bytes() const {
    return ((is_whole() ? length * width : marks_at() + mark_bytes()) + 3) & -4;
  }
  FP8COMM_INLINE bool is_better_whole() const {
    return 2 * changes > length || bytes() >= length * width;
  }
};

enum class Cast : int64_t { kNone, kToBFloat16, kToFloat16 };  // From float32.

struct Comparison {
  const uint8_t* source;
  uint8_t* reference;  // Aligned to 16 bytes, and followed by zeros up to the next 4.
  uint8_t* slot;       // Aligned to 16 bytes, with twice the reference's bytes and 16 more.
  int64_t length, width;
  Cast cast;

  FP8COMM_INLINE int source_width() const { return cast == Cast::kNone ? width : 4; }
};

struct Finding {
  uint32_t changes, escapes, replaced, checksum;
};

// Makes each reference equal its source. A whole span's record is its reference, and any other's
// starts its slot.
struct FindChanges {
  const Comparison* spans;
  int64_t count;
  Finding* findings;
  bool is_full;  // Then every span is whole, and replaces nothing.
};

struct Move {
  const uint32_t* from;
  uint32_t* to;
  int64_t words;
};

struct JoinRecords {
  const Move* moves;
  int64_t count;
};

// The part of a box of words that the receiver holds, and where. Without `corner`, it holds none.
struct Window {
  uint8_t* corner;
  int64_t ndim;
  struct Dim {
    int64_t size, begin, end, stride;
  } dims[kMaxWindowDims];  // The innermost first.

  FP8COMM_INLINE uint8_t* locate(int64_t index) const {
    if (corner == nullptr) return nullptr;
    int64_t offset = 0;
    for (int d = 0; d < ndim; ++d) {
      const int64_t outer = d + 1 == ndim ? 0 : index / dims[d].size;
      const int64_t at = index - outer * dims[d].size;
      if (at < dims[d].begin || at >= dims[d].end) return nullptr;
      offset += (at - dims[d].begin) * dims[d].stride;
      index = outer;
    }
    return corner + offset;
  }
};

// A record whose size has been checked, and whose bytes may be anything.
struct Delivery {
  const uint8_t* bytes;  // Aligned to 4.
  int64_t length, width, changes, escapes;
  int64_t first;  // The index of its first word in the box.
  int64_t window;
  int64_t is_audited;  // Whether to read all its words in the window, changed or not.

  FP8COMM_INLINE Record record() const {
    return {static_cast<int>(length), static_cast<int>(width), static_cast<int>(changes),
            static_cast<int>(escapes)};
  }
};

struct Outcome {
  uint32_t replaced, checksum, is_malformed;
  uint32_t held;   // The sum of `held_term` before the write if the span is audited, and else 0.
  uint32_t added;  // What the write adds to that sum. A whole span starts it from 0.
};

// With `outcomes` it only reads. Without, it writes what has been found well formed.
struct ApplyChanges {
  const Delivery* spans;
  int64_t count;
  const Window* windows;
  Outcome* outcomes;
};

FP8COMM_INLINE int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

// Reads the changes of a record that is not whole, and never leaves it.
struct ChangeReader {
  const uint8_t* bytes;
  Record record;
  int change, escape;  // How many of each lie behind it.
  bool is_malformed;

  // Calls `visit(index, step, escaped word)` for the marks in these bytes of theirs.
  template <typename Visit>
  FP8COMM_INLINE void read(int begin, int end, Visit visit) {
    const uint8_t* const marks = bytes + record.marks_at();
    for (int at = begin; at < end; ++at) {
      // A mark that follows another is in the same page.
      const uint32_t follows = marks[at] << 1 | (at > 0 ? marks[at - 1] >> 7 : 0);
      for (uint32_t bits = marks[at]; bits != 0; bits &= bits - 1, ++change) {
        if (change >= record.changes) return void(is_malformed = true);
        const int bit = lowest_bit(bits);
        const uint8_t* const pair = bytes + 2 * change;
        const int index = (8 * at + bit - change) * kPageWords + pair[0];
        const int before = pair[change > 0 ? -2 : 0];
        is_malformed |= (follows >> bit & 1) & (before >= pair[0]);
        if (index >= record.length) return void(is_malformed = true);
        uint32_t word = 0;
        if (pair[1] == 0) {
          if (escape >= record.escapes) return void(is_malformed = true);
          const uint8_t* const from = bytes + record.escapes_at() + escape++ * record.width;
          for (int i = 0; i < record.width; ++i) word |= uint32_t{from[i]} << 8 * i;
        }
        visit(index, static_cast<int8_t>(pair[1]), word);
      }
    }
  }

  FP8COMM_INLINE bool has_ended() const {
    return change == record.changes && escape == record.escapes;
  }
};

// Applies a span's changes, or only sums their terms for an `Outcome`. A null place is not held.
struct Applier {
  int width;
  bool writes;
  uint32_t replaced = 0, added = 0;

  FP8COMM_INLINE void change(uint8_t* place, int index, int step, uint32_t word) {
    if (place == nullptr) return;
    const uint32_t before = read_word(place, width);
    const uint32_t after = step == 0 ? word : after_step(before, step, width);
    writes ? write_word(place, width, after) : add_terms(index, before, after);
  }

  FP8COMM_INLINE void add_terms(uint32_t index, uint32_t before, uint32_t after) {
    replaced += checksum_term(index, before);
    added += held_term(index, after) - held_term(index, before);
  }

  // A word of a whole span replaces only a different one.
  FP8COMM_INLINE void overwrite(uint8_t* place, int index, uint32_t word) {
    if (place == nullptr) return;
    const uint32_t before = read_word(place, width);
    added += held_term(index, word);
    if (before == word) return;
    replaced += checksum_term(index, before);
    if (writes) write_word(place, width, word);
  }
};

}  // namespace fp8comm
