// The kernels that find the words that changed, and apply them.
#include "cpu/changes.h"

#include <memory>
#include <type_traits>

#include "cpu/sharing.h"

namespace fp8comm::cpu {
namespace {

// Few enough that what the comparing loop has asked for arrives while its changes are written.
constexpr int kComparedWords = 1024;

// Calls `body` with a word's width as a compile-time constant.
template <typename Body>
auto with_width(int width, Body body) {
  if (width == 2) return body(std::integral_constant<int, 2>{});
  return width == 1 ? body(std::integral_constant<int, 1>{})
                    : body(std::integral_constant<int, 4>{});
}

class Finder {
 public:
  explicit Finder(const Loops& loops) : loops_(loops) {}

  Finding find(const Comparison& span, bool is_full) {
    record_ = {static_cast<int>(span.length), static_cast<int>(span.width), 0, 0};
    replaced_ = 0;
    memset(marks_, 0, sizeof marks_);
    bool is_whole = is_full, has_counted = is_full;
    for (int first = 0; first < span.length; first += kComparedWords) {
      const int count = std::min<int>(kComparedWords, span.length - first);
      uint8_t* const reference = span.reference + first * span.width;
      const uint8_t* const words =
          span.cast == Cast::kNone ? span.source + first * span.width : cast_;
      const bool only_copies = is_whole && span.cast == Cast::kNone;
      const int found = only_copies ? 0 : compare(span, first, is_whole ? nullptr : indices_);
      if (!has_counted && 2 * found > count) {
        // Counting the rest is far quicker than noting changes that a whole span does not need.
        int total = record_.changes;
        for (int at = (span.length - 1) & -kComparedWords; at >= first; at -= kComparedWords) {
          total += compare(span, at, nullptr);  // Backwards, so that `cast_` ends as it was.
        }
        has_counted = true, is_whole = 2 * total > span.length;
      }
      if (is_whole) {
        if (!is_full) {
          replaced_ += loops_.checksum_replaced(span.width, reference, words, first, count);
        }
        memcpy(reference, words, count * span.width);
      } else if (span.width == 2) {
        note(2, found, first, words, reference, span.slot);
      } else {
        note(span.width, found, first, words, reference, span.slot);
      }
    }
    if (is_whole || (record_.changes > 0 && record_.is_better_whole())) {
      record_.changes = kWholeSpan, record_.escapes = 0;
    } else if (record_.changes > 0) {
      memcpy(span.slot + record_.escapes_at(), escapes_, record_.escapes * record_.width);
      memcpy(span.slot + record_.marks_at(), marks_, record_.bytes() - record_.marks_at());
    }
    const uint8_t* const bytes = record_.is_whole() ? span.reference : span.slot;
    return {static_cast<uint32_t>(record_.changes), static_cast<uint32_t>(record_.escapes),
            replaced_, loops_.checksum(bytes, record_.bytes() / 4)};
  }

 private:
  // The loop takes whole steps, so the end of a span is filled up with zeros.
  int compare(Comparison words, int first, uint16_t* indices) {
    words.source += first * words.source_width(), words.reference += first * words.width;
    words.length = std::min<int>(kComparedWords, words.length - first);
    if (words.length % kStep == 0) return loops_.find_unequal(words, cast_, indices);
    alignas(4) uint8_t source[4 * kComparedWords] = {}, reference[4 * kComparedWords] = {};
    memcpy(source, words.source, words.length * words.source_width());
    memcpy(reference, words.reference, words.length * words.width);
    words.source = source, words.reference = reference;
    words.length = (words.length + kStep - 1) & -kStep;
    return loops_.find_unequal(words, cast_, indices);
  }

  FP8COMM_INLINE void note(int width, int found, int first, const uint8_t* words,
                           uint8_t* reference, uint8_t* pairs) {
    int changes = record_.changes;
    uint32_t replaced = replaced_;
    for (int i = 0; i < found; ++i, ++changes) {
      const uint32_t at = indices_[i] * width, index = first + indices_[i];
      const uint32_t before = read_word(reference + at, width);
      const uint32_t after = read_word(words + at, width);
      write_word(reference + at, width, after);
      replaced += checksum_term(index, before);
      const uint32_t step = step_between(before, after, width), mark = changes + index / kPageWords;
      write_word(pairs + 2 * changes, 2, index % kPageWords | step << 8);
      marks_[mark / 8] |= 1 << mark % 8;
      if (step == 0) write_word(escapes_ + record_.escapes++ * width, width, after);
    }
    record_.changes = changes, replaced_ = replaced;
  }

  const Loops& loops_;
  Record record_;
  uint32_t replaced_;
  alignas(64) uint8_t cast_[2 * kComparedWords];
  uint16_t indices_[kComparedWords + kSpareIndices];
  alignas(4) uint8_t escapes_[kSpanWords / 2 * 4];
  uint8_t marks_[(kSpanWords / 2 + kSpanWords / kPageWords) / 8 + 4];
};

// Calls `visit(place, index, count)` for the span's words in each row of the window.
template <typename Visit>
void for_each_row(const Delivery& span, const Window& window, Visit visit) {
  if (window.corner == nullptr) return;
  const Window::Dim row = window.dims[0];
  for (int64_t start = -(span.first % row.size); start < span.length; start += row.size) {
    const int64_t begin = std::max<int64_t>(start + row.begin, 0);
    const int64_t count = std::min(start + row.end, span.length) - begin;
    uint8_t* const place = count > 0 ? window.locate(span.first + begin) : nullptr;
    if (place != nullptr) visit(place, begin, count);
  }
}

// The sum of `held_term` over consecutive words: they are those that differ from zeros.
uint32_t checksum_held(const Loops& loops, int width, const uint8_t* words, int first, int count) {
  alignas(64) static uint8_t zeros[4 * kSpanWords];
  return loops.checksum_replaced(width, words, zeros, first, count);
}

uint32_t audit(const Loops& loops, const Delivery& span, const Window& window) {
  const int64_t width = span.width, stride = window.dims[0].stride;
  uint32_t held = 0;
  for_each_row(span, window, [&](const uint8_t* place, int first, int count) {
    if (stride == width) return void(held += checksum_held(loops, width, place, first, count));
    for (int i = 0; i < count; ++i) {
      held += held_term(first + i, read_word(place + i * stride, width));
    }
  });
  return held;
}

void apply_whole(const Loops& loops, const Delivery& span, const Window& window, Applier& applier) {
  const int64_t width = span.width, stride = window.dims[0].stride;
  for_each_row(span, window, [&](uint8_t* place, int first, int count) {
    const uint8_t* const words = span.bytes + first * width;
    if (stride != width) {
      for (int i = 0; i < count; ++i) {
        applier.overwrite(place + i * stride, first + i, read_word(words + i * width, width));
      }
    } else if (applier.writes) {
      memcpy(place, words, count * width);
    } else {
      applier.replaced += loops.checksum_replaced(width, place, words, first, count);
      applier.added += checksum_held(loops, width, words, first, count);
    }
  });
}

// Where a span starts, if the window holds all of it as consecutive words.
uint8_t* unbroken_run(const Delivery& span, const Window& window) {
  const Window::Dim row = window.dims[0];
  if (window.corner == nullptr || row.stride != span.width) return nullptr;
  return span.first % row.size + span.length <= row.end ? window.locate(span.first) : nullptr;
}

// A span's changes. Their checksums are summed from here, in vectors.
struct ChangeList {
  uint16_t indices[kSpanWords / 2];
  uint32_t before[kSpanWords / 2], after[kSpanWords / 2];
};

// Writes a record that is not whole; or lists what it would change, and returns how many words.
// Returns -1 if it is malformed.
//
// Each turn decodes 64 marks and asks for their words, and then applies the changes of the turn
// before, whose words have arrived in the cache meanwhile.
template <int kWidth, bool kWrites, typename Locate>
int apply_marked(const uint8_t* pairs, const Record record, Locate locate, ChangeList& list) {
  const uint8_t *const marks = pairs + record.marks_at(), *escape = pairs + record.escapes_at();
  int decoded = 0, applied = 0, listed = 0, last = -1;
  for (int at = 0; at < record.mark_bytes() || applied < decoded; at += 8) {
    const int arrived = decoded, left = record.mark_bytes() - at;
    uint64_t bits = 0;
    if (left > 0) left >= 8 ? memcpy(&bits, marks + at, 8) : memcpy(&bits, marks + at, left);
    if (decoded + __builtin_popcountll(bits) > record.changes) return -1;
    for (; bits != 0; bits &= bits - 1, ++decoded) {
      const int index =
          (8 * at + __builtin_ctzll(bits) - decoded) * kPageWords + pairs[2 * decoded];
      if (index <= last || index >= record.length) return -1;
      list.indices[decoded] = last = index;
      __builtin_prefetch(locate(index));
    }
    for (; applied < arrived; ++applied) {
      const int index = list.indices[applied], step = static_cast<int8_t>(pairs[2 * applied + 1]);
      uint32_t escaped = 0;
      if (__builtin_expect(step == 0, false)) {
        if (escape == marks) return -1;
        memcpy(&escaped, escape, kWidth), escape += kWidth;
      }
      uint8_t* const place = locate(index);
      if (place == nullptr) continue;
      const uint32_t before = read_word(place, kWidth);
      const uint32_t after = step == 0 ? escaped : after_step(before, step, kWidth);
      if constexpr (kWrites) {
        write_word(place, kWidth, after);
      } else {
        list.indices[listed] = index, list.before[listed] = before, list.after[listed++] = after;
      }
    }
  }
  return decoded == record.changes && escape == marks ? listed : -1;
}

int apply_marked(const Delivery& span, const Window& window, bool writes, ChangeList& list) {
  return with_width(span.width, [&](auto width) {
    const auto with = [&](auto locate) {
      return writes ? apply_marked<width, true>(span.bytes, span.record(), locate, list)
                    : apply_marked<width, false>(span.bytes, span.record(), locate, list);
    };
    uint8_t* const run = unbroken_run(span, window);
    if (run != nullptr) return with([=](int index) { return run + index * width; });
    return with([&](int index) { return window.locate(span.first + index); });
  });
}

Outcome apply(const Loops& loops, const Delivery& span, const Window& window, bool writes,
              ChangeList& list) {
  const Record record = span.record();
  const uint32_t checksum = writes ? 0 : loops.checksum(span.bytes, record.bytes() / 4);
  const uint32_t held = span.is_audited && !writes ? audit(loops, span, window) : 0;
  Applier applier = {record.width, writes};
  if (record.is_whole()) apply_whole(loops, span, window, applier);
  const int listed = record.is_whole() ? 0 : apply_marked(span, window, writes, list);
  loops.sum_changes(list.indices, list.before, list.after, listed, applier);
  return {applier.replaced, checksum, listed < 0, held, applier.added};
}

}  // namespace

void run(const Loops& loops, const FindChanges& job, int max_threads) {
  share(job.count, job.count * kSpanWords, max_threads, [&](int64_t begin, int64_t end) {
    const auto finder = std::make_unique<Finder>(loops);
    for (int64_t i = begin; i < end; ++i) job.findings[i] = finder->find(job.spans[i], job.is_full);
  });
}

void run(const Loops&, const JoinRecords& job, int max_threads) {
  share(job.count, job.count * kSpanWords, max_threads, [&](int64_t begin, int64_t end) {
    for (const Move* move = job.moves + begin; move < job.moves + end; ++move) {
      memcpy(move->to, move->from, 4 * move->words);
    }
  });
}

void run(const Loops& loops, const ApplyChanges& job, int max_threads) {
  share(job.count, job.count * kSpanWords, max_threads, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<ChangeList> list(new ChangeList);  // Not zeroed: most of it stays unused.
    for (int64_t i = begin; i < end; ++i) {
      const Delivery& span = job.spans[i];
      const Outcome outcome = apply(loops, span, job.windows[span.window], !job.outcomes, *list);
      if (job.outcomes) job.outcomes[i] = outcome;
    }
  });
}

}  // namespace fp8comm::cpu
