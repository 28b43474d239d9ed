#include "portable/lora_rows.h"
#include "portable/lora_slices.h"
#include "tensor_core.h"

namespace llm_kernels {
namespace {

// A block multiplies a tile of kRows rows with one adapter by kRanks rows of its weights, the
// slices' ranks counting as one axis. Both stream through a ring of kStages stages of kDepth
// columns. Warps split the tile's rows and ranks, and those left over split each stage's columns.
//
// To fill the GPU from few tiles, a cluster of blocks splits the hidden dimension. Each warp sends
// its sums to the block that owns the row, which adds them in a fixed order.
template <class T, int kRows, int kRanks, int kRowWarps, int kRankWarps, int kDepth, int kStages>
struct TileShrink : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 2;
  static constexpr int kDepthWarps = kThreads / device::kWarp / (kRowWarps * kRankWarps);
  static constexpr int kRowTiles = kRows / kRowWarps / 16, kRankTiles = kRanks / kRankWarps / 8;
  static constexpr int kPacks = kDepth / 8;            // 16-byte packs in a row of a stage
  static constexpr int kCopyRows = kThreads / kPacks;  // rows that one round of copies covers
  static constexpr int kCopies = (kRows + kRanks) / kCopyRows;
  static constexpr int kStageBytes = (kRows + kRanks) * kDepth * 2;
  static constexpr int kPitch = kRanks + 8;  // of the sums: spreads a fragment over the banks
  static constexpr int kSumBytes = kDepthWarps * kRows * kPitch * 4;
  static_assert((kRows + kRanks) % kCopyRows == 0 && kDepth % (32 * kDepthWarps) == 0);

  using Rows = Tiler<kRows, kThreads>;
  struct alignas(128) Shared {  // the ring follows, then a cluster's sums
    typename Rows::Shared rows;
  };
  using Sums = float[kRowTiles][kRankTiles][4];

  ShrinkArgs args;
  Pairing pairing;
  Rows tiler;
  Pieces ranks;
  Divisor rank_blocks;
  int split_log;
  int64_t block_columns;
  int sums_offset;  // from the ring; a lone block reuses the ring

  // Swizzled, so that the same pack of eight rows lies in eight different banks.
  static DEVICE uint32_t pack_offset(int row, int pack) {
    return (row * kPacks + (pack ^ (row & 7))) * 16;
  }

  DEVICE void multiply_stage(uint32_t stage, int size, Sums& sums) const {
    const int row = warp() % kRowWarps * kRowTiles * 16;
    const int rank = warp() / kRowWarps % kRankWarps * kRankTiles * 8;
    if (row >= size) return;
#pragma unroll
    for (int first = 0; first < kPacks; first += 4 * kDepthWarps) {
      const int pack = first + warp() / (kRowWarps * kRankWarps) * 4;
      uint32_t right[kRankTiles][4];
#pragma unroll
      for (int n = 0; n < kRankTiles; ++n) {
        load_fragments(right[n],
                       stage + pack_offset(kRows + rank + n * 8 + lane() % 8, pack + lane() / 8));
      }
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int m = i % kRowTiles, half = i / kRowTiles;
        uint32_t left[4];
        load_fragments(
            left, stage + pack_offset(row + m * 16 + lane() % 16, pack + 2 * half + lane() / 16));
#pragma unroll
        for (int n = 0; n < kRankTiles; ++n) {
          multiply_add<T>(sums[m][n], left, right[n][2 * half], right[n][2 * half + 1]);
        }
      }
    }
  }

  // Rows past the tile or the last rank are never copied: what the ring holds there reaches only
  // sums that are dropped.
  DEVICE void multiply(const Tile& tile, int first_rank, int part, uint32_t ring,
                       Sums& sums) const {
    const int own_row = device::thread() / kPacks, own_pack = device::thread() % kPacks;
    const int64_t begin = part * block_columns;
    const int64_t columns = least(block_columns, args.slices[0].width - begin);
    const int steps = int(ceil_div(most<int64_t>(columns, 0), kDepth));

    const T* sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int row = own_row + i * kCopyRows, rank = first_rank + row - kRows;
      sources[i] = nullptr;
      if (row < kRows) {
        if (row < tile.size) sources[i] = row_of<T>(args.slices[0].full, tile.row(row)) + begin;
      } else if (rank < ranks.total()) {
        const auto [slice, index] = ranks.find(args, rank);
        sources[i] = weight_row<T>(slice, tile.adapter, index) + begin;
      }
    }
    const auto start_stage = [&](int step, int stage) {
      if (step < steps) {
        const int64_t column = int64_t{step} * kDepth + own_pack * 8;
        const bool present = column < columns;
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          if (!sources[i]) continue;
          start_copy(ring + stage * kStageBytes + pack_offset(own_row + i * kCopyRows, own_pack),
                     sources[i] + (present ? column : 0), present);
        }
      }
      close_copy_group();
    };

#pragma unroll
    for (int step = 0; step < kStages - 1; ++step) start_stage(step, step);
    for (int step = 0, stage = 0, spare = kStages - 1; step < steps; ++step) {
      await_copy_groups<kStages - 2>();
      device::barrier();
      start_stage(step + kStages - 1, spare);
      multiply_stage(ring + stage * kStageBytes, tile.size, sums);
      spare = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
  }

  // The inbox is [block of the cluster][depth warp][the owner's rows][kPitch]. Row r belongs to
  // block r % split.
  DEVICE void send(const Sums& sums, int size, int part, float* inbox) const {
    const int first_row = warp() % kRowWarps * kRowTiles * 16 + fragment_row();
    const int first_rank = warp() / kRowWarps % kRankWarps * kRankTiles * 8 + 2 * fragment_part();
    const int sender = part * kDepthWarps + warp() / (kRowWarps * kRankWarps);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int row = first_row + 8 * i;
      if (row >= size) break;
      float* place = inbox + (sender * (kRows >> split_log) + (row >> split_log)) * kPitch;
#pragma unroll
      for (int n = 0; n < kRankTiles; ++n) {
        const float first = sums[i / 2][n][i % 2 * 2], second = sums[i / 2][n][i % 2 * 2 + 1];
        float* to = place + first_rank + n * 8;
        if (split_log == 0) {
          *reinterpret_cast<float2*>(to) = {first, second};
        } else {
          store_in_block(row & ((1 << split_log) - 1), to, first, second);
        }
      }
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const int part = device::block() & ((1 << split_log) - 1);
    const auto [slot, rank_block] = rank_blocks.divide(device::block() >> split_log);
    const int first_rank = rank_block * kRanks, own_rank = device::thread() % kRanks;
    const bool writes = first_rank + own_rank < ranks.total();
    const auto out = ranks.find(args, writes ? first_rank + own_rank : 0);
    char* ring = reinterpret_cast<char*>(&shared + 1);
    float* inbox = reinterpret_cast<float*>(ring + sums_offset);
    tiler.prepare(shared.rows);
    if (split_log > 0) await_cluster_start();
    pairing.shrink_awaits_inputs();

    const Tile tile = tiler.find(slot, shared.rows);
    if (tile.size == 0) return;
    if (tile.adapter >= 0) {
      Sums sums = {};
      multiply(tile, first_rank, part, shared_address(ring), sums);
      if (split_log == 0) device::barrier();
      send(sums, tile.size, part, inbox);
      split_log == 0 ? device::barrier() : cluster_barrier();
    }

    const int owned = kRows >> split_log;
    for (int i = device::thread() / kRanks; writes; i += kThreads / kRanks) {
      const int row = (i << split_log) + part;
      if (row >= tile.size) break;
      float sum = 0;
      if (tile.adapter >= 0) {
#pragma unroll 4
        for (int block = 0; block < 1 << split_log; ++block) {
          float block_sum = 0;
#pragma unroll
          for (int w = 0; w < kDepthWarps; ++w) {
            block_sum += inbox[((block * kDepthWarps + w) * owned + i) * kPitch + own_rank];
          }
          sum += block_sum;
        }
        sum *= args.scale;
      }
      store_low_rank<T>(out.slice, args.low_rank_type, tile.row(row), out.index, sum);
    }
  }
};

template <int kRows, int kRanks, int kRowWarps, int kRankWarps, int kDepth, int kStages>
void launch_tiles(const ShrinkArgs& args, Pairing pairing, Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen =
        TileShrink<decltype(element), kRows, kRanks, kRowWarps, kRankWarps, kDepth, kStages>;
    const device::Traits& gpu = device::traits(context);
    const typename Chosen::Rows tiler(args.rows);
    const Pieces ranks(args, [](const LoraSlice& slice) { return slice.rank; });
    const Divisor rank_blocks(ceil_div(ranks.total(), kRanks));
    const int64_t tiles = tiler.slots() * rank_blocks.value(), width = args.slices[0].width;

    int split_log = 0;
    while (gpu.has_clusters() && split_log < 3 && tiles << (split_log + 1) <= 2 * gpu.cores &&
           width >> split_log > kDepth) {
      ++split_log;
    }
    split_log = TUNE(split, split_log);
    const int64_t block_columns = round_up(ceil_div(width, 1 << split_log), 64);
    const int ring_bytes =
        int(least<int64_t>(ceil_div(block_columns, kDepth), kStages)) * Chosen::kStageBytes;
    const int sums_offset = split_log == 0 ? 0 : ring_bytes;
    const size_t bytes =
        sizeof(typename Chosen::Shared) + most(ring_bytes, sums_offset + Chosen::kSumBytes);
    device::launch(
        Chosen{{}, args, pairing, tiler, ranks, rank_blocks, split_log, block_columns, sums_offset},
        {tiles << split_log, Chosen::kThreads, bytes, 1 << split_log}, context);
  });
}

}  // namespace

void launch_best(const ShrinkArgs& args, Pairing pairing, Context& context) {
  const int ranks = int(Pieces(args, [](const LoraSlice& slice) { return slice.rank; }).total());
  const int64_t tokens = args.rows.tokens;
  int tile = tokens * ranks <= 512 ? 0
             : ranks <= 16         ? (tokens <= 512 ? 1 : 3)
             : tokens <= 64        ? 1
             : tokens <= 1024      ? 5
                                   : 6;
  if (args.type == Float::f32 || !wide_operands(args) || !Tiler<16, 256>::serves(args.rows))
    tile = 0;
  switch (TUNE(tile, tile)) {
    case 0:
      return launch_portable(args, pairing, context);
    case 1:
      return launch_tiles<16, 16, 1, 2, 128, 8>(args, pairing, context);
    case 2:
      return launch_tiles<32, 16, 2, 1, 128, 6>(args, pairing, context);
    case 3:
      return launch_tiles<64, 16, 4, 1, 128, 4>(args, pairing, context);
    case 4:
      return launch_tiles<32, 32, 2, 2, 128, 5>(args, pairing, context);
    case 5:
      return launch_tiles<32, 64, 1, 4, 128, 4>(args, pairing, context);
    case 6:
      return launch_tiles<64, 64, 2, 2, 64, 5>(args, pairing, context);
#ifdef LLM_KERNELS_TUNING
    case 7:
      return launch_tiles<128, 64, 4, 2, 64, 4>(args, pairing, context);
    case 8:
      return launch_tiles<64, 64, 2, 2, 128, 5>(args, pairing, context);
    case 9:
      return launch_tiles<16, 16, 1, 1, 256, 6>(args, pairing, context);
    case 10:
      return launch_tiles<32, 16, 2, 1, 256, 4>(args, pairing, context);
    case 11:
      return launch_tiles<16, 32, 1, 4, 256, 4>(args, pairing, context);
    case 12:
      return launch_tiles<16, 8, 1, 1, 256, 8>(args, pairing, context);
#endif
  }
}

}  // namespace llm_kernels
