// A warp-specialised product on the shared TMA, wgmma and pipeline headers.
#include <iterator>
#include <tuple>
#include <utility>

#include "gemm.h"
#include "portable/early_launch.h"
#include "ptx/tma.h"
#include "ptx/wgmma.h"
#include "sm90/pipeline.h"

namespace llm_kernels {
namespace {

// Gives up, so that a wrong count or phase is a verdict and not a hang.
struct TimedMbarrier : Mbarrier {
  static constexpr int64_t kMaxCycles = 1 << 28;
  int* timeouts;

  DEVICE void wait(uint32_t parity) {
    for (const int64_t start = clock64(); !try_wait(parity);) {
      if (clock64() - start < kMaxCycles) continue;
      atomicAdd(timeouts, 1);
      return;
    }
  }
};

// The first warpgroup loads, and each of the other two multiplies 64 of the tile's rows.
template <int kConfig>
struct Gemm : Kernel {
  static constexpr GemmConfig kIs = kConfigs[kConfig];
  static constexpr int kN = kIs.n, kRank = kIs.rank, kCluster = kIs.cluster;
  static constexpr bool kRegisters = kIs.a_in_registers, kMnMajor = kIs.b_mn_major;
  using T = std::tuple_element_t<int(kIs.element), std::tuple<F16, Bf16, E4m3>>;
  static constexpr int kM = 128, kK = kSwizzleBytes / sizeof(T), kSteps = 4, kStages = 3;
  static constexpr int kThreads = 3 * kWarpgroup, kResidentBlocks = 1, kConsumerWarps = 8;
  static constexpr int kBRows = kMnMajor ? kK : kN, kBTiles = kN / kBRows;

  struct Stage {
    SwizzledTile<T, kM> a;
    SwizzledTile<T, kBRows> b[kBTiles];
  };
  using Ring = Pipeline<Stage, kStages, kCluster, TimedMbarrier>;
  using OutTile = SwizzledTile<float, 16>;
  struct Shared {
    Ring ring;
    OutTile out[kConsumerWarps];
  };
  struct Place {
    int row, column, batch;

    DEVICE Coordinates in_batch(int x, int y) const {
      return {{x, y, batch % 2, batch / 2 % 2, batch / 4}};
    }
  };

  TensorMap<kRank> out, a;
  TensorMap<2> b;
  int row_tiles, column_tiles, k_tiles;
  Report* report;

  DEVICE void produce(Ring& ring, Place place) const {
    typename Ring::Cursor at;
#pragma unroll 1
    for (int k = 0; k < k_tiles * kK; k += kK, at.advance()) {
      Stage& stage = ring.acquire(at);
      tma_load(&stage.a, a, place.in_batch(k, place.row), ring.full[at.stage]);
      for (int i = 0; i < kBTiles; ++i) {
        const int n = place.column + i * kBRows;
        tma_load(&stage.b[i], b, kMnMajor ? Coordinates{{n, k}} : Coordinates{{k, n}},
                 ring.full[at.stage]);
      }
    }
    ring.drain(at);
  }

  static DEVICE auto b_of(const Stage& stage, int step) {
    if constexpr (kMnMajor) {
      return mn_major(stage.b, step);
    } else {
      return k_major(stage.b[0], step);
    }
  }

  DEVICE void multiply(Ring& ring, int consumer, float (&sums)[kN / 2]) const {
    typename Ring::Cursor at, previous;
#pragma unroll 1
    for (int tile = 0; tile < k_tiles; ++tile, previous = at, at.advance()) {
      Stage& stage = ring.wait(at);
      [[maybe_unused]] uint32_t fragments[kSteps][4];
      if constexpr (kRegisters) {
#pragma unroll
        for (int i = 0; i < 4 * kSteps; ++i) {
          const int step = i / 4, word = i % 4;
          const int row = 16 * consumer + word % 2 * 8 + fragment_row();
          const int byte = step * kStepBytes + word / 2 * 16 + 4 * fragment_part();
          fragments[step][word] = reinterpret_cast<uint32_t&>(stage.a.at(row, byte / sizeof(T)));
        }
      }
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool accumulate = tile > 0 || step > 0;
        if constexpr (kRegisters) {
          wgmma(sums, fragments[step], b_of(stage, step), accumulate);
        } else {
          wgmma(sums, k_major(stage.a, step, consumer / 4 * 64), b_of(stage, step), accumulate);
        }
      }
      wgmma_commit();
      wgmma_wait<kRegisters ? 0 : 1>();
      if (tile > 0) ring.release(previous);
    }
    wgmma_wait<0>();
    pin(sums);
    ring.release(previous);
  }

  // Each warp stores its 16 rows, a tile of columns at a time.
  DEVICE void epilogue(OutTile& tile, Place place, const float (&sums)[kN / 2]) const {
#pragma unroll
    for (int first = 0; first < kN; first += OutTile::kColumns) {
#pragma unroll
      for (int i = 0; i < min(kN, OutTile::kColumns) / 2; ++i) {
        const int n = i / 4, half = i / 2 % 2, c = i % 2;
        tile.at(8 * half + fragment_row(), 8 * n + 2 * fragment_part() + c) = sums[first / 2 + i];
      }
      fence_async_shared();
      device::sync_warp();
      if (lane() == 0) {
        tma_store(tile, out, place.in_batch(place.column + first, place.row));
        tma_store_wait<0>();
      }
      device::sync_warp();
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const int rest = device::block() / row_tiles;
    Place place{device::block() % row_tiles * kM, rest % column_tiles * kN, rest / column_tiles};
    if (device::thread() == 0) {
      tma_prefetch_l2(a, place.in_batch(0, place.row));
      for (auto& barrier : shared.ring.full) barrier.timeouts = &report->timeouts;
      for (auto& barrier : shared.ring.empty) barrier.timeouts = &report->timeouts;
    }
    shared.ring.init(kConsumerWarps);
    await_inputs();
    if (device::thread() == 0) {
      uint32_t address = shared_address(&shared);
      asm volatile("" : "+r"(address));  // or the compiler would trust the declared alignment
      if (address % 1024) report->misaligned = 1;
      report->arch = 90;
    }

    if (device::shuffle(warp(), 0) < 4) {
      shrink_registers<40>();
      if (device::thread() == 0) produce(shared.ring, place);
    } else {
      grow_registers<232>();
      const int consumer = device::shuffle(warp(), 0) - 4;
      float sums[kN / 2];
#pragma unroll
      for (int i = 0; i < kN / 2; ++i) sums[i] = 1000;  // which the first step must ignore
      pin(sums);
      multiply(shared.ring, consumer, sums);
      place.row += 16 * consumer;
      epilogue(shared.out[consumer], place, sums);
    }
  }
};

template <int kRank, class T>
TensorMap<kRank> map_of(const Matrix& matrix, int rows, int columns, int box_rows,
                        const Context& context) {
  TensorDimension outer[kRank - 1] = {{rows, matrix.stride, box_rows}};
  for (int i = 1; i < kRank - 1; ++i) outer[i] = {2, outer[i - 1].size * outer[i - 1].stride, 1};
  return {static_cast<const T*>(matrix.data), columns, outer, context};
}

template <int kConfig>
void launch_config(const GemmArgs& args, Context& context) {
  using G = Gemm<kConfig>;
  using T = typename G::T;
  const auto [b_rows, b_columns] =
      G::kMnMajor ? std::pair(args.k, args.n) : std::pair(args.n, args.k);
  const G kernel{{},
                 map_of<G::kRank, float>(args.out, args.m, args.n, 16, context),
                 map_of<G::kRank, T>(args.a, args.m, args.k, G::kM, context),
                 map_of<2, T>(args.b, b_rows, b_columns, G::kBRows, context),
                 int(ceil_div(args.m, G::kM)),
                 int(ceil_div(args.n, G::kN)),
                 int(ceil_div(args.k, G::kK)),
                 args.report};
  const int blocks = kernel.row_tiles * kernel.column_tiles << (G::kRank - 2);
  device::launch(kernel, {blocks, G::kThreads, sizeof(typename G::Shared), G::kCluster}, context);
}

template <int... kAll>
void launch_one_of(std::integer_sequence<int, kAll...>, const GemmArgs& args, Context& context) {
  ((args.config == kAll ? launch_config<kAll>(args, context) : void()), ...);
}

}  // namespace

bool launch_tuned(const GemmArgs& args, Context& context) {
  if (!device::traits(context).sm90a) return launch_sm80(args, context);
  launch_one_of(std::make_integer_sequence<int, std::size(kConfigs)>{}, args, context);
  return true;
}

}  // namespace llm_kernels
