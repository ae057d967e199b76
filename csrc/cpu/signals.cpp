// fp8comm._C.Signals: one-bit signals in memory that two processes share.
//
// They behave as those of torch's symmetric memory: `put` waits until the last signal has been
// taken, and `take` until there is one. What was written before a put is visible after its take.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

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

// Each rank has a line of signals for every sender, with a word for each channel.
struct Signals {
  static constexpr int kChannels = 16;

  int rank;
  std::map<int, uintptr_t> lines;
  // Given a peer and the seconds waited, says why to give up, or None. It also lets Ctrl-C in.
  py::function why_not;

  void flip(int receiver, int sender, int channel, uint32_t from) const {
    if (channel < 0 || channel >= kChannels) throw std::out_of_range("no such channel");
    auto* word = reinterpret_cast<uint32_t*>(lines.at(receiver)) + sender * kChannels + channel;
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
};

}  // namespace

void bind_signals(py::module_ module) {
  py::class_<Signals>(module, "Signals")
      .def(py::init<int, std::map<int, uintptr_t>, py::function>())
      .def("put", &Signals::put)
      .def("take", &Signals::take)
      .attr("line_bytes") = Signals::kChannels * sizeof(uint32_t);
}

}  // namespace fp8comm
