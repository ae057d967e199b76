// fp8comm._C.Signals and StampRing: one-bit signals and stamps in memory that processes share.
//
// Signals behave as those of torch's symmetric memory: `put` waits until the last signal has been
// taken, and `take` until there is one. What was written before a put is visible after its take.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace py = pybind11;

namespace fp8comm {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr uint32_t kSet = 1;
// Only one side can be waiting: the taker while the bit is clear, the putter while it is set.
constexpr uint32_t kHasSleeper = 2;
// Longer than a peer's small call takes, and short beside what a sleep and a wake-up cost a large.
constexpr auto kYielding = 200us;
constexpr auto kLongestSleep = 100ms;

void sleep_while([[maybe_unused]] uint32_t* word, [[maybe_unused]] uint32_t value) {
#ifdef __linux__
  const timespec longest{0, std::chrono::nanoseconds(kLongestSleep).count()};
  syscall(SYS_futex, word, FUTEX_WAIT, value, &longest, nullptr, 0);
#endif
}

void wake([[maybe_unused]] uint32_t* word) {
#ifdef __linux__
  syscall(SYS_futex, word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
#endif
}

bool try_flip(uint32_t* word, uint32_t from) {
  if ((__atomic_load_n(word, __ATOMIC_ACQUIRE) & kSet) != from) return false;
  if (__atomic_exchange_n(word, from ^ kSet, __ATOMIC_ACQ_REL) & kHasSleeper) wake(word);
  return true;
}

// Gives up after one sleep.
bool flip_soon(uint32_t* word, uint32_t from) {
  py::gil_scoped_release release;
  // Yielding hands the core to the peer if they share one.
  for (const auto end = Clock::now() + kYielding; Clock::now() < end; std::this_thread::yield()) {
    if (try_flip(word, from)) return true;
  }
  const uint32_t seen = __atomic_fetch_or(word, kHasSleeper, __ATOMIC_ACQ_REL) | kHasSleeper;
  if ((seen & kSet) != from) sleep_while(word, seen);
  return try_flip(word, from);
}

// A rank's header has a line with its stamp, then a line for every sender, with a word for each
// channel.
struct Signals {
  static constexpr int kChannels = 16;

  int rank;
  std::map<int, uintptr_t> headers;
  // Given a peer and the seconds waited, says why to give up, or None. It also lets Ctrl-C in.
  py::function why_not;

  void flip(int receiver, int sender, int channel, uint32_t from) const {
    if (channel < 0 || channel >= kChannels) throw std::out_of_range("no such channel");
    auto* line = reinterpret_cast<uint32_t*>(headers.at(receiver)) + (1 + sender) * kChannels;
    uint32_t* word = line + channel;
    if (try_flip(word, from)) return;
    for (const auto start = Clock::now(); !flip_soon(word, from);) {
      const std::chrono::duration<double> waited = Clock::now() - start;
      const py::object cause = why_not(receiver == rank ? sender : receiver, waited.count());
      if (try_flip(word, from)) return;  // A peer may signal, and then leave.
      if (!cause.is_none()) throw std::runtime_error(cause.cast<std::string>());
    }
  }

  void put(int peer, int channel) const { flip(peer, rank, channel, 0); }
  void take(int peer, int channel) const { flip(rank, peer, channel, kSet); }

  // The signals order these accesses.
  uint64_t& stamp_of(int owner) const { return *reinterpret_cast<uint64_t*>(headers.at(owner)); }
  void sign(uint64_t stamp) const { __atomic_store_n(&stamp_of(rank), stamp, __ATOMIC_RELAXED); }
  std::optional<int> stranger(const std::vector<int>& peers, uint64_t stamp) const {
    for (const int peer : peers) {
      if (__atomic_load_n(&stamp_of(peer), __ATOMIC_RELAXED) != stamp) return peer;
    }
    return std::nullopt;
  }
};

// The stamps of a rank's latest transfers. An entry holds the low bits of its transfer's number and
// the high bits of its stamp, so a peer can read it at any time without a lock.
struct StampRing {
  static constexpr uint64_t kEntries = 512, kNumberMask = (1 << 24) - 1;

  uintptr_t address;
  uint64_t noted = 0;

  void note(uint64_t stamp) {
    // The top bit, which no stamp has, marks the entry as written.
    const uint64_t entry = uint64_t{1} << 63 | (stamp & ~kNumberMask) | (noted & kNumberMask);
    __atomic_store_n(entries(address) + noted++ % kEntries, entry, __ATOMIC_RELAXED);
  }

  bool differs_from(uintptr_t other) const {
    for (uint64_t index = 0; index < kEntries; ++index) {
      const uint64_t mine = entries(address)[index];
      const uint64_t theirs = __atomic_load_n(entries(other) + index, __ATOMIC_RELAXED);
      if (mine && theirs && mine != theirs && !((mine ^ theirs) & kNumberMask)) return true;
    }
    return false;
  }

  static uint64_t* entries(uintptr_t start) { return reinterpret_cast<uint64_t*>(start); }
};

}  // namespace

void bind_signals(py::module_ module) {
  py::class_<Signals>(module, "Signals")
      .def(py::init<int, std::map<int, uintptr_t>, py::function>())
      .def("put", &Signals::put)
      .def("take", &Signals::take)
      .def("sign", &Signals::sign)
      .def("stranger", &Signals::stranger)
      .attr("line_bytes") = Signals::kChannels * sizeof(uint32_t);
  py::class_<StampRing>(module, "StampRing")
      .def(py::init<uintptr_t>())
      .def("note", &StampRing::note)
      .def("differs_from", &StampRing::differs_from)
      .attr("nbytes") = StampRing::kEntries * sizeof(uint64_t);
}

}  // namespace fp8comm
