// Three ways for a block of a shrink to bring its operands to the tensor cores.
//
// The tile's rows form kBands bands, in each of which kTurns warps take turns along the hidden
// dimension. A thread loads 16 bytes of every kPassRows-th row, from own_row() and own_column() on.
#pragma once

#include "kernels/lora_granules.h"
#include "ptx/load.h"
#include "ptx/mma.h"

namespace llm_kernels {

constexpr int kUnit = 32;  // columns that a 16-byte load by each lane covers

// The first of the tile's rows that this lane multiplies.
template <class Feed>
DEVICE int first_band_row() {
  return warp() % Feed::kBands * (Feed::kRows / Feed::kBands) + fragment_row();
}

// A warp's products of kRows rows with kRanks rows of weights.
template <class T, int kRows, int kRanks>
struct WarpSums {
  // A lane's 16 bytes of every eighth row. That permutes a unit's columns alike in both operands.
  struct Unit {
    Pack<T, 8> rows[kRows / 8], weights[kRanks / 8];
  };

  float values[kRows / 16][kRanks / 8][4];

  DEVICE void add(const Unit& unit) {
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      constexpr int kRowTiles = kRows / 16;
      const int m = i % kRowTiles, k_half = i / kRowTiles, word = 2 * k_half;
      const uint32_t *top = unit.rows[2 * m].words + word, *low = unit.rows[2 * m + 1].words + word;
#pragma unroll
      for (int n = 0; n < kRanks / 8; ++n) {
        const uint32_t* right = unit.weights[n].words + word;
        multiply_add<T>(values[m][n], {top[0], low[0], top[1], low[1]}, right[0], right[1]);
      }
    }
  }
};

// Where a thread's first loads lie. Rows past the tile or the last rank repeat that one.
template <class T, int kRowPasses, int kRankPasses>
struct Sources {
  const T *rows[kRowPasses], *weights[kRankPasses];

  DEVICE void advance(int columns) {
#pragma unroll
    for (const T*& row : rows) row += columns;
#pragma unroll
    for (const T*& row : weights) row += columns;
  }
};

// What a block multiplies. `columns` may be 0. Only a ShiftedFeed takes other than a multiple of 8.
struct Extent {
  int rows, ranks, columns;
};

// Straight from global memory into fragments, with no barrier. It has the lowest latency.
struct DirectFeed {
  static constexpr int kRows = 16, kRanks = 16, kBands = 1, kTurns = 8, kResidentBlocks = 2;
  static constexpr int kPassRows = 8, kDepth = 4;        // units that a warp loads in one turn
  static constexpr int kUnsplitUnits = kTurns * kDepth;  // that are not worth splitting

  template <class T>
  struct Shared {};

  static DEVICE int own_row() { return fragment_row(); }
  static DEVICE int own_column() { return warp() * kDepth * kUnit + fragment_part() * 8; }

  template <class T, class From, class Sums>
  static DEVICE void multiply(From from, const Extent& extent, Shared<T>&, Sums& sums) {
    const auto load = [](const T* at) { return load_once(at); };
    const int end = unsigned(extent.columns) / kUnit, rest = unsigned(extent.columns) % kUnit;
    int unit = warp() * kDepth;
#pragma unroll 1
    for (; unit + kDepth <= end; unit += kTurns * kDepth, from.advance(kTurns * kDepth * kUnit)) {
      add_units<kDepth>(from, kDepth, sums, load);
    }
    if (unit < end) add_units<kDepth - 1>(from, end - unit, sums, load);
    if (rest == 0 || warp() > 0) return;
    from.advance((end - unit) * kUnit);
    add_units<1>(from, 1, sums, [&](const T* at) {
      return Pack<T, 8>::load_or_zeros(at, fragment_part() * 8 < rest);
    });
  }

 private:
  template <int kMaxUnits, class From, class Sums, class Load>
  static DEVICE void add_units(const From& from, int count, Sums& sums, Load load) {
    typename Sums::Unit units[kMaxUnits];
#pragma unroll
    for (int u = 0; u < kMaxUnits; ++u) {
      const int column = (u < count ? u : 0) * kUnit;
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) units[u].rows[i] = load(from.rows[i] + column);
#pragma unroll
      for (int n = 0; n < kRanks / 8; ++n) units[u].weights[n] = load(from.weights[n] + column);
    }
    device::keep_load_order();
#pragma unroll
    for (int u = 0; u < kMaxUnits; ++u) {
      if (u >= count) break;
      sums.add(units[u]);
    }
  }
};

// Passes over `columns` through a ring of stages. request(stage, column) starts the copies into a
// stage, and use(stage) follows when they have arrived. Leaves the shared memory free for other
// use.
template <int kStages, int kColumns, class Request, class Use>
DEVICE void run_ring(int columns, Request request, Use use) {
  const auto fill = [&](int stage, int column) {
    if (column < columns) request(stage, column);
    cp_async_commit();
  };
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) fill(stage, stage * kColumns);
#pragma unroll 1
  for (int column = 0, stage = 0, spent = kStages - 1; column < columns; column += kColumns) {
    cp_async_wait<kStages - 2>();
    device::barrier();
    fill(spent, column + (kStages - 1) * kColumns);
    use(stage);
    spent = stage;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
  device::barrier();
}

// Through a ring of kStages stages in shared memory, each with a unit for every turn. Loads stay in
// flight while the warps multiply, and take whole cache lines.
template <class Config>
struct StagedFeed : Config {
  using Config::kRanks, Config::kBands, Config::kTurns, Config::kStages;
  static constexpr int kRows = 32, kPassRows = 8 * kBands, kUnsplitUnits = 16;
  static constexpr int kColumns = kTurns * kUnit, kPacks = kColumns / 8;  // in a stage's row

  template <class T>
  struct Shared {
    Pack<T, 8> stages[kStages][kRows + kRanks][kPacks];  // the weights follow the rows
  };

  static DEVICE int own_row() { return unsigned(device::thread()) / kPacks; }
  static DEVICE int own_column() { return unsigned(device::thread()) % kPacks * 8; }

  template <class T, class From, class Sums>
  static DEVICE void multiply(const From& from, const Extent& extent, Shared<T>& shared,
                              Sums& sums) {
    const auto request = [&](int stage, int column) {
      const bool present = column + own_column() < extent.columns;
      Pack<T, 8>* to = &shared.stages[stage][own_row()][place(own_row(), own_column() / 8)];
#pragma unroll
      for (int row = 0; row < kRows; row += kPassRows) {
        cp_async(to + row * kPacks, from.rows[row / kPassRows] + column,
                 present && row + own_row() < extent.rows);
      }
#pragma unroll
      for (int rank = 0; rank < kRanks; rank += kPassRows) {
        cp_async(to + (kRows + rank) * kPacks, from.weights[rank / kPassRows] + column,
                 present && rank + own_row() < extent.ranks);
      }
    };
    const int first_row = first_band_row<StagedFeed>();
    const int pack = place(fragment_row(), warp() / kBands * 4 + fragment_part());
    run_ring<kStages, kColumns>(extent.columns, request, [&](int stage) {
      typename Sums::Unit unit;
#pragma unroll
      for (int i = 0; i < kRows / kBands / 8; ++i)
        unit.rows[i] = shared.stages[stage][first_row + 8 * i][pack];
#pragma unroll
      for (int n = 0; n < kRanks / 8; ++n)
        unit.weights[n] = shared.stages[stage][kRows + fragment_row() + 8 * n][pack];
      sums.add(unit);
    });
  }

 private:
  // Odd rows swap their units in pairs, so that two rows of a fragment use different banks.
  static DEVICE int place(int row, int pack) { return pack ^ (row & 1) * 4; }
};

// The same for rows of any length and alignment. A stage's row has one more granule than packs.
template <class Config>
struct ShiftedFeed : StagedFeed<Config> {
  using Base = StagedFeed<Config>;
  using Base::kColumns, Base::own_row, Base::own_column;
  using Base::kRows, Base::kRanks, Base::kBands, Base::kStages, Base::kPassRows, Base::kPacks;

  template <class T>
  struct Shared {
    Pack<T, 8> stages[kStages][kRows + kRanks][kPacks + 4];  // two rows use different banks
    const T* starts[kRows + kRanks];
  };

  template <class T, class From, class Sums>
  static DEVICE void multiply(const From& from, const Extent& extent, Shared<T>& shared,
                              Sums& sums) {
    // Calls visit(a row of the stage, the thread's first element of it, whether it exists).
    const auto each_row = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kRows / kPassRows; ++i) {
        const int row = i * kPassRows + own_row();
        visit(row, from.rows[i], row < extent.rows);
      }
#pragma unroll
      for (int i = 0; i < kRanks / kPassRows; ++i) {
        const int rank = i * kPassRows + own_row();
        visit(kRows + rank, from.weights[i], rank < extent.ranks);
      }
    };
    each_row([&](int row, const T* first, bool) {
      if (own_column() == 0) shared.starts[row] = first;
    });
    device::barrier();

    constexpr int kOctets = kRows / kBands / 8;
    const int first_row = first_band_row<Base>(), pack = warp() / kBands * 4 + fragment_part();
    const auto operand_row = [&](int i) {
      return i < kOctets ? first_row + 8 * i : kRows + fragment_row() + 8 * (i - kOctets);
    };
    int shifts[kOctets + kRanks / 8];
#pragma unroll
    for (int i = 0; i < kOctets + kRanks / 8; ++i)
      shifts[i] = shift_of(shared.starts[operand_row(i)]);

    const auto exists = [&](int row) {
      return row < kRows ? row < extent.rows : row - kRows < extent.ranks;
    };
    // One thread a row copies the extra granule.
    static_assert(kRows + kRanks <= kPassRows * kPacks);
    const int extra_row = min(device::thread(), kRows + kRanks - 1);
    const T* extra = granule_of(shared.starts[extra_row]) + kColumns;
    const auto request = [&](int stage, int column) {
      auto& to = shared.stages[stage];
      if (column + kColumns + 8 <= extent.columns) {  // whole granules take far fewer instructions
        each_row([&](int row, const T* first, bool present) {
          cp_async(&to[row][own_column() / 8], granule_of(first) + column, present);
        });
        if (device::thread() == extra_row)
          cp_async(&to[extra_row][kPacks], extra + column, exists(extra_row));
        return;
      }
#pragma unroll 2
      for (unsigned i = device::thread(); i < (kRows + kRanks) * (kPacks + 1);
           i += kPassRows * kPacks) {
        const int row = i / (kPacks + 1), granule = i % (kPacks + 1), first = column + 8 * granule;
        copy_granule(&to[row][granule], shared.starts[row] + first,
                     exists(row) ? extent.columns - first : kNoElements);
      }
    };
    run_ring<kStages, kColumns>(extent.columns, request, [&](int stage) {
      const auto operand = [&](int i) {
        return read_shifted(&shared.stages[stage][operand_row(i)][pack], shifts[i]);
      };
      typename Sums::Unit unit;
#pragma unroll
      for (int i = 0; i < kOctets; ++i) unit.rows[i] = operand(i);
#pragma unroll
      for (int n = 0; n < kRanks / 8; ++n) unit.weights[n] = operand(kOctets + n);
      sums.add(unit);
    });
  }
};

}  // namespace llm_kernels
