// The kernels for a matmul's operands.
#include "cpu/operands.h"

#include "cpu/column_packers.h"
#include "cpu/sharing.h"

namespace fp8comm::cpu {
namespace {

// Rows long enough to stream memory, and tiles that stay in the second level of the cache.
constexpr int kTileRows = 512, kTileRowBytes = 256, kBandRowBytes = 1024;

}  // namespace

void run(const Loops& loops, const ColumnPack& job, int max_threads) {
  // A block lies in one tile.
  const bool is_whole = job.codec.block_cols == kWhole;
  const bool by_band =
      job.key == nullptr && job.codec.rule != Rule::kHadamard && job.rows <= INT32_MAX;
  const int size = item_size(job.codec.dtype);
  const Transposition matrix = {job.plain, nullptr, job.rows, job.cols, 8 * size};
  const int64_t rows = is_whole ? job.rows : by_band ? kBandRows : kTileRows;
  const Tiling tiles({0, 0, job.rows, job.cols}, rows,
                     (by_band ? kBandRowBytes : kTileRowBytes) / size);
  share(tiles.size(), job.rows * job.cols, max_threads, [&](int64_t begin, int64_t end) {
    StripPacker general(loops, job, tiles[0].rows);
    const auto turn = [&](const Tiling& some, int64_t first, int64_t last) {
      for_each_turned_strip(loops, matrix, some, first, last,
                            [&](auto... strip) { general.pack(strip...); });
    };
    if (!by_band) return turn(tiles, begin, end);
    BandPacker fast(loops, job, tiles[0].cols);
    for (int64_t i = begin; i < end; ++i) {
      Region rest = tiles[i];
      const Region even = {rest.row, rest.col, rest.rows, rest.cols & -kStep};
      if (even.cols > 0 && fast.pack(even, tiles[std::min(i + 1, end - 1)])) {
        rest.col += even.cols, rest.cols -= even.cols;
      }
      const Tiling strips(rest, rest.rows, kLineBytes / size);
      if (rest.cols > 0) turn(strips, 0, strips.size());
    }
  });
}

void run(const Loops& loops, const Transposition& job, int max_threads) {
  const Tiling tiles({0, 0, job.rows, job.cols}, kTileRows, kTileRowBytes * 8 / job.bits);
  const int64_t to_pitch = job.bytes(job.rows);
  const auto write = [&](const Region& strip, const uint8_t* turned, int64_t pitch) {
    uint8_t* const first = job.to + strip.col * to_pitch + job.bytes(strip.row);
    copy(turned, pitch, {first, to_pitch, strip.cols, job.bytes(strip.rows)});
  };
  share(tiles.size(), job.rows * job.cols, max_threads, [&](int64_t begin, int64_t end) {
    for_each_turned_strip(loops, job, tiles, begin, end, write);
  });
}

void run(const Loops&, const Swizzle& job, int max_threads) {
  share(ceil_div(job.rows, 128), job.rows * job.cols, max_threads,
        [job](int64_t begin, int64_t end) {
          uint8_t* to = job.to + begin * job.across() * 512;
          for (int64_t row = begin * 128; row < end * 128; row += 128) {
            for (int64_t col = 0; col < job.cols; col += 4) {
              for (int index = 0; index < 128; ++index, to += 4) {
                const uint32_t word = job.word(row, col, index);
                memcpy(to, &word, sizeof word);
              }
            }
          }
        });
}

}  // namespace fp8comm::cpu
