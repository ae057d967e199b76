// The kernels that find the words that changed, and apply them. One warp takes a span.
#pragma once

#include "codec/changes.h"
#include "cuda/warp.cuh"

namespace fp8comm::cuda {

constexpr int kJoiningThreads = 128;
constexpr int kLaneWords = kPageWords / kLanes;
constexpr int kPagesInFlight = 4;

using LaneWords = uint32_t[kLaneWords];

struct LaneSums {
  uint32_t before, all;  // Over the lower lanes, and over the warp.
};

FP8COMM_DEVICE LaneSums sum_over_lanes(uint32_t own) {
  LaneSums sums = {0, own};
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    const uint32_t others = __shfl_xor_sync(kAllLanes, sums.all, bit);
    sums = {sums.before + (lane() & bit ? others : 0), sums.all + others};
  }
  return sums;
}

FP8COMM_DEVICE uint32_t checksum_over_lanes(const uint8_t* bytes, int words) {
  uint32_t sum = 0;
  for (int i = lane(); i < words; i += kLanes) sum += checksum_term(i, read_word(bytes + 4 * i, 4));
  return sum_over_lanes(sum).all;
}

// A lane's words as they lie in memory, with zeros after the first `left`. Taking them apart comes
// later, so that no load waits for another.
template <int kWidth>
struct Loaded {
  uint32_t packed[kLaneWords * kWidth / 4];

  FP8COMM_DEVICE void load(const uint8_t* from, int left) {
    constexpr int kAlignment = kWidth == 1 ? 8 : 16;
    if (left < kLaneWords || reinterpret_cast<uintptr_t>(from) % kAlignment != 0) {
#pragma unroll
      for (uint32_t& word : packed) word = 0;
#pragma unroll
      for (int at = 0; at < kLaneWords * kWidth; at += kWidth) {
        if (at < left * kWidth) packed[at / 4] |= read_word(from + at, kWidth) << at % 4 * 8;
      }
    } else if constexpr (kWidth == 1) {
      const uint2 two = *reinterpret_cast<const uint2*>(from);
      packed[0] = two.x, packed[1] = two.y;
    } else {
#pragma unroll
      for (int i = 0; i < kLaneWords * kWidth / 4; i += 4) {
        const uint4 four = *reinterpret_cast<const uint4*>(from + 4 * i);
        packed[i] = four.x, packed[i + 1] = four.y, packed[i + 2] = four.z, packed[i + 3] = four.w;
      }
    }
  }

  FP8COMM_DEVICE void unpack(LaneWords& words) const {
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      words[i] = packed[i * kWidth / 4] >> i * kWidth % 4 * 8 & ~0u >> (32 - 8 * kWidth);
    }
  }
};

// Writes a span's record. Its marks and escaped words wait in the second half of the slot.
class Recorder {
 public:
  FP8COMM_DEVICE Recorder(const Comparison& span, bool is_full)
      : span_(span),
        record_{static_cast<int>(span.length), static_cast<int>(span.width), 0, 0},
        is_full_(is_full),
        is_whole_(is_full) {
    const int mark_words = (Record{record_.length, 1, record_.length / 2, 0}.mark_bytes() + 3) / 4;
    marks_ = reinterpret_cast<uint32_t*>(span.slot + ((span.length * span.width + 15) & -16));
    escapes_ = reinterpret_cast<uint8_t*>(marks_ + mark_words);
    for (int i = lane(); i < mark_words; i += kLanes) marks_[i] = 0;
    __syncwarp();
  }

  template <int kSourceWidth, int kWidth>
  FP8COMM_DEVICE void compare() {
#pragma unroll 1
    for (int start = 0; start < record_.length; start += kPagesInFlight * kPageWords) {
      Loaded<kSourceWidth> source[kPagesInFlight];
      Loaded<kWidth> reference[kPagesInFlight];
      const int first = start + lane() * kLaneWords;
#pragma unroll
      for (int page = 0; page < kPagesInFlight; ++page) {
        const int at = first + page * kPageWords;
        source[page].load(span_.source + at * kSourceWidth, record_.length - at);
        reference[page].load(span_.reference + at * kWidth, record_.length - at);
      }
#pragma unroll
      for (int page = 0; page < kPagesInFlight; ++page) {
        LaneWords before, after;
        reference[page].unpack(before), source[page].unpack(after);
        if constexpr (kSourceWidth != kWidth) cast(after);
        note<kWidth>(first + page * kPageWords, before, after);
      }
    }
  }

  FP8COMM_DEVICE Finding finish() {
    __syncwarp();
    if (is_whole_ || (record_.changes > 0 && record_.is_better_whole())) {
      record_.changes = kWholeSpan, record_.escapes = 0;
    } else {
      const uint8_t* const marks = reinterpret_cast<const uint8_t*>(marks_);
      for (int at = record_.escapes_at() + lane(); at < record_.bytes(); at += kLanes) {
        const int mark = at - record_.marks_at();
        span_.slot[at] = mark < 0                      ? escapes_[at - record_.escapes_at()]
                         : mark < record_.mark_bytes() ? marks[mark]
                                                       : 0;
      }
    }
    __syncwarp();
    const uint8_t* const bytes = record_.is_whole() ? span_.reference : span_.slot;
    const uint32_t checksum = checksum_over_lanes(bytes, record_.bytes() / 4);
    return {static_cast<uint32_t>(record_.changes), static_cast<uint32_t>(record_.escapes),
            sum_over_lanes(is_full_ ? 0 : replaced_).all, checksum};
  }

 private:
  FP8COMM_DEVICE void cast(LaneWords& words) const {
#pragma unroll
    for (uint32_t& word : words) {
      const float value = from_bits(word);
      word = span_.cast == Cast::kToBFloat16 ? to_bfloat16(value) : to_float16(value);
    }
  }

  template <int kWidth>
  FP8COMM_DEVICE void note(int first, const LaneWords& before, const LaneWords& after) {
    uint32_t counts = 0;  // Changes in the low half, and escapes in the high.
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      if (before[i] != after[i]) counts += step_between(before[i], after[i], kWidth) ? 1 : 0x10001;
    }
    if (!__any_sync(kAllLanes, counts != 0)) return;
    const LaneSums sums = sum_over_lanes(counts);
    int change = record_.changes + (sums.before & 0xFFFF);
    int escape = record_.escapes + (sums.before >> 16);
    record_.changes += sums.all & 0xFFFF, record_.escapes += sums.all >> 16;
    is_whole_ |= 2 * record_.changes > record_.length;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      if (before[i] == after[i]) continue;
      const uint32_t index = first + i, step = step_between(before[i], after[i], kWidth);
      write_word(span_.reference + index * kWidth, kWidth, after[i]);
      replaced_ += checksum_term(index, before[i]);
      if (is_whole_) continue;
      const uint32_t mark = change + index / kPageWords;
      write_word(span_.slot + 2 * change++, 2, index % kPageWords | step << 8);
      atomicOr(marks_ + mark / 32, 1u << mark % 32);
      if (step == 0) write_word(escapes_ + escape++ * kWidth, kWidth, after[i]);
    }
  }

  const Comparison span_;
  Record record_;
  const bool is_full_;
  bool is_whole_;
  uint32_t replaced_ = 0;  // This lane's part.
  uint32_t* marks_;
  uint8_t* escapes_;
};

__global__ void __launch_bounds__(kLanes)
    find_changes_kernel(const __grid_constant__ FindChanges job) {
  Comparison span = job.spans[blockIdx.x];
  span.source = in_register(const_cast<uint8_t*>(span.source));
  span.reference = in_register(span.reference), span.slot = in_register(span.slot);
  Recorder recorder(span, job.is_full);
  if (span.cast != Cast::kNone) {
    recorder.compare<4, 2>();
  } else if (span.width == 2) {
    recorder.compare<2, 2>();
  } else if (span.width == 1) {
    recorder.compare<1, 1>();
  } else {
    recorder.compare<4, 4>();
  }
  const Finding finding = recorder.finish();
  if (lane() == 0) job.findings[blockIdx.x] = finding;
}

__global__ void __launch_bounds__(kJoiningThreads)
    join_records_kernel(const __grid_constant__ JoinRecords job) {
  const Move move = job.moves[blockIdx.x];
  for (int i = threadIdx.x; i < move.words; i += kJoiningThreads) move.to[i] = move.from[i];
}

// Each lane takes some bytes of the marks, and counts what the lanes before it will read.
// Returns whether this lane has found the record malformed.
FP8COMM_DEVICE bool apply_marked(const Delivery& span, const Window& window, Applier& applier) {
  const Record record = span.record();
  const int each = (record.mark_bytes() + kLanes - 1) / kLanes;
  const int begin = min(lane() * each, record.mark_bytes());
  const int end = min(begin + each, record.mark_bytes());
  int changes = 0, escapes = 0;
  for (int at = begin; at < end; ++at) changes += __popc(span.bytes[record.marks_at() + at]);
  const int change = sum_over_lanes(changes).before;
  for (int i = change; i < min(change + changes, record.changes); ++i) {
    escapes += span.bytes[2 * i + 1] == 0;
  }
  const int escape = sum_over_lanes(escapes).before;
  ChangeReader reader = {span.bytes, record, change, escape, false};
  reader.read(begin, end, [&](int index, int step, uint32_t word) {
    applier.change(window.locate(span.first + index), index, step, word);
  });
  return reader.is_malformed || (lane() == kLanes - 1 && !reader.has_ended());
}

FP8COMM_DEVICE uint32_t audit(const Delivery& span, const Window& window) {
  uint32_t held = 0;
  for (int i = lane(); i < span.length; i += kLanes) {
    const uint8_t* const place = window.locate(span.first + i);
    if (place != nullptr) held += held_term(i, read_word(place, span.width));
  }
  return sum_over_lanes(held).all;
}

__global__ void __launch_bounds__(kLanes)
    apply_changes_kernel(const __grid_constant__ ApplyChanges job) {
  const Delivery span = job.spans[blockIdx.x];
  const Window& window = job.windows[span.window];
  const Record record = span.record();
  Applier applier = {record.width, job.outcomes == nullptr};
  bool is_malformed = false;
  if (record.is_whole()) {
    for (int i = lane(); i < record.length; i += kLanes) {
      const uint32_t word = read_word(span.bytes + i * record.width, record.width);
      applier.overwrite(window.locate(span.first + i), i, word);
    }
  } else {
    is_malformed = apply_marked(span, window, applier);
  }
  if (applier.writes) return;
  const uint32_t replaced = sum_over_lanes(applier.replaced).all;
  const uint32_t added = sum_over_lanes(applier.added).all;
  const uint32_t held = span.is_audited ? audit(span, window) : 0;
  const uint32_t checksum = checksum_over_lanes(span.bytes, record.bytes() / 4);
  is_malformed = __any_sync(kAllLanes, is_malformed);
  if (lane() == 0) job.outcomes[blockIdx.x] = {replaced, checksum, is_malformed, held, added};
}

}  // namespace fp8comm::cuda
