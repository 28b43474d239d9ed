// A linear layer for a few tokens, at the speed at which its weights can be read.
//
// Each SM gets one block and an equal share of the tiles of 16 rows. The steps of those tiles, in a
// row, are cut into equal shares for the block's warps, so a warp streams without meeting another.
// It leaves its sums in shared memory at the end of each tile, and after one barrier they are added
// in the order of the warps. A block takes half an SM, so the next kernel's can start beside it.
#pragma once

#include "linear/gate.h"
#include "linear/stream.h"
#include "portable/indexing.h"

namespace llm_kernels {

struct Knobs { int early, per_sm; };
inline Knobs knobs{2, 1};

// Division where the product of both numbers is below 2^31, in a quarter of a Divisor's bytes.
class ShortDivisor {
 public:
  explicit ShortDivisor(int value) : magic_(uint32_t(ceil_div(int64_t{1} << 31, value))) {}
  DEVICE int divide(int n) const { return __umulhi(2 * n, magic_); }

 private:
  uint32_t magic_;
};

template <class Format, int kTokens, bool kLongGroups, int kWarps = 16, int kDepth = 2, int kMode = 0>
struct StreamProduct : Kernel {
  using Stream = WeightStream<Format, kTokens, kLongGroups>;
  using Input = typename Stream::Input;
  static constexpr int kThreads = kWarps * device::kWarp, kResidentBlocks = kWarps > 16 ? 1 : 2;
  static constexpr int kMaxTiles = kThreads / kTileRows;

  // What a thread needs to finish its row of a tile, worked out while the first loads travel.
  struct alignas(16) Ending {
    float scale, bias;
    int column;
    uint16_t sums;  // the index of the first
    uint8_t slots, token;
  };

  // Behind this come the sums, as [tokens, slots, kTileRows], and the input. The slot of a warp's
  // sums for a tile is the sum of their numbers.
  struct alignas(128) Shared {
    typename Stream::Stage stages[kWarps][kDepth];
    Ending endings[kThreads];
  };

  // Tiles over blocks, and a block's steps over warps.
  int least_tiles, larger_blocks;  // those first blocks have a tile more
  int share;
  ShortDivisor steps;

  // With a gate, a tile has 8 columns of the result, and its last 8 rows are `partners` further on.
  int width, tile_width, partners;
  int early, bulk_tile; const char* bulk_codes;
  Stream stream;
  typename Input::Source source;
  int tokens, input_offset, token_sums;
  ShortDivisor shares, most_tiles;
  int token_step;
  Gate gate;
  Matrix out;
  const void* bias;
  const float* row_scales;
  int row_scale_stride;

  DEVICE int column_of(int tile, int row) const { return tile * tile_width + (row & (tile_width - 1)); }
  DEVICE int half_of(int row) const { return row >= 8 ? partners : 0; }

  // A last half that is past the end repeats the first.
  DEVICE typename Stream::Tile tile_at(int tile) const {
    const int first = tile * tile_width;
    return stream.tile(first, partners ? first + partners : min(first + 8, width - 8));
  }

  DEVICE void operator()(Shared& shared) const {
    const int first_tile = device::block() * least_tiles + min(device::block(), larger_blocks);
    const int tiles = least_tiles + (device::block() < larger_blocks);
#if __CUDA_ARCH__ >= 900 && !defined(LLM_KERNELS_EMU)
    if (kMode & 8 && device::thread() == 0) {
      const auto bulk = [](const void* from, int bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes)); };
      bulk(source.matrix.data, source.columns << !source.quantised);
      const int bytes = min(tiles * bulk_tile, early);
      const char* from = bulk_codes + int64_t(first_tile) * bulk_tile;
      bulk(from, bytes);
      if (partners) bulk(from + int64_t(partners / 8) * bulk_tile, bytes);
    }
#endif
    const int own_warp = device::shuffle(warp(), 0), first = own_warp * share;
    const int count = min(share, tiles * stream.steps() - first);
    const int start = steps.divide(first);
    int step = first - start * stream.steps(), next_step = step, next_tile = first_tile + start;
    auto tile = tile_at(next_tile);
    if constexpr (kMode & 6) {
      if (device::thread() * 32 < source.columns) prefetch_l2(row_of<char>(source.matrix, 0) + device::thread() * (source.quantised ? 32 : 64));
#pragma unroll 1
      for (int i = 0; i < min(min(early, count), stream.steps() - step); ++i) stream.prefetch(tile, step + i, kMode & 4);
    }
    await_inputs();

    auto& ring = shared.stages[own_warp];
    const auto fill = [&](int stage, bool wanted) {
      if (wanted) {
        stream.copy(ring[stage], tile, next_step);
        if (++next_step == stream.steps()) next_step = 0, tile = tile_at(++next_tile);
      }
      cp_async_commit();
    };
    auto* const memory = reinterpret_cast<char*>(&shared);
    const Input input(memory + input_offset, tokens, stream.steps(), stream.has_blocks());
    if (kMode & 1) fill(0, count > 0);
    input.start(source, [](int token) { return token; });
    cp_async_commit();
#pragma unroll
    for (int i = kMode & 1; i < kDepth; ++i) fill(i, i < count);
    shared.endings[device::thread()] = ending_of(first_tile, tiles);
    cp_async_wait<kDepth - (kMode & 1)>();
    input.finish(source);

    auto* const slots = reinterpret_cast<float*>(&shared + 1);
    int slot = own_warp + start, stage = 0;
    typename Stream::Sums sums = {};
#pragma unroll 1
    for (int left = count; left > 0;) {
      cp_async_wait<kDepth - 1>();
      const auto taken = stream.take(ring[stage]);
      fill(stage, left > kDepth);
      stage = stage + 1 == kDepth ? 0 : stage + 1;
      if (kMode & 16) sums[0][0] += device::float_of(taken.codes[0][0].words[0]); else
      stream.multiply(sums, taken, input, step);
      if (--left == 0 || ++step == stream.steps()) {
        leave(sums, slots + slot++ * kTileRows);
        step = 0;
      }
    }
    finish(shared.endings[device::thread()], slots);
  }

  DEVICE void leave(typename Stream::Sums& sums, float* slot) const {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = i / 2 * 8 + 2 * fragment_part() + i % 2;
      float &upper = sums[i / 2][i % 2], &lower = sums[i / 2][2 + i % 2];
      if (token < tokens) {
        reinterpret_cast<float2*>(slot + token * token_sums)[fragment_row()] = {upper, lower};
      }
      upper = lower = 0;
    }
  }

  // Each 16 threads finish a tile, for every `token_step`th token.
  DEVICE Ending ending_of(int first_tile, int tiles) const {
    const int team = unsigned(device::thread()) / kTileRows, row = lane() % kTileRows;
    const int token = most_tiles.divide(team);
    const int tile = team - token * (least_tiles + (larger_blocks > 0));
    const int column = column_of(first_tile + tile, row);
    if (tile >= tiles || column >= width || token >= min(tokens, token_step)) return {0, 0, 0, 0, 0, kTokens};
    const int first_warp = shares.divide(tile * stream.steps());
    const int last_warp = shares.divide((tile + 1) * stream.steps() - 1);
    Ending ending{Stream::kFactor, 0, column, uint16_t(token * token_sums + (first_warp + tile) * kTileRows + row),
                  uint8_t(last_warp - first_warp + 1), uint8_t(token)};
    const int weight_row = half_of(row) + column;
    if (Format::kFp8 && row_scales) ending.scale = row_scales[weight_row * row_scale_stride];
    Format::with_data(source.type, [&](auto element) {
      if (bias) ending.bias = load_float(static_cast<const decltype(element)*>(bias) + weight_row);
    });
    return ending;
  }

  DEVICE void finish(const Ending ending, const float* slots) const {
    int token = ending.token, count = ending.slots;
    const float* from = slots + ending.sums;
    F16* to = row_of<F16>(out, token) + ending.column;
    const bool writes = lane() % kTileRows < tile_width;
    bool works = token < tokens, any_works = device::ballot(works);
    device::barrier();
#pragma unroll 1
    while (any_works) {
      float sum = 0;
#pragma unroll
      for (int first = 0; first < kWarps; first += 8) {
        if (first > 0 && first >= count) break;
        float parts[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          parts[i] = first + i < count ? from[(first + i) * kTileRows] : 0;
        }
        sum += tree_sum<8>(parts);
      }
      sum = __fmul_rn(sum, ending.scale);
      Format::with_data(source.type, [&](auto element) {
        using T = decltype(element);
        auto result = Pack<T, 1>::round({sum + ending.bias});
        if (gate != Gate::none) {
          result = gated(gate, result, {{uint16_t(device::shuffle_xor(result.words[0], 8))}});
        }
        if (works && writes) result.store(reinterpret_cast<T*>(to));
      });
      works = (token += token_step) < tokens;
      any_works = device::ballot(works);
      from += token_step * token_sums;
      count = works ? count : 0;
      to += token_step * out.stride;
    }
  }

  // Returns false if the input does not fit shared memory.
  static bool try_launch(const LinearArgs& args, Context& context) {
    const Weight& weight = args.weight;
    const Stream stream(weight, 0);
    const int64_t tiles = ceil_div(weight.rows, kTileRows), sms = sm_count(context) * knobs.per_sm;
    const int64_t waves = ceil_div(tiles, sms * kMaxTiles);
    const int64_t blocks = min(tiles, sms * (waves == 1 ? 1 : round_up(waves, 2)));
    const int most_tiles = int(ceil_div(tiles, blocks)), tokens = int(args.tokens);
    const int token_sums = (kWarps + most_tiles) * kTileRows + 4;  // padded to spread over the banks
    const int input_offset = sizeof(Shared) + round_up(tokens * token_sums * sizeof(float), 128);
    const size_t shared_bytes = input_offset + Input::bytes_for(tokens, stream.steps());
    if (shared_bytes >= device::traits(context).shared_bytes) return false;
    const int share = int(ceil_div(most_tiles * stream.steps(), kWarps));
    const int width = int(width_of(weight, args.gate));
    const bool gated = args.gate != Gate::none;
    const StreamProduct kernel{
        {}, int(tiles / blocks), int(tiles % blocks), share, ShortDivisor(stream.steps()),
        width, gated ? kTileRows / 2 : kTileRows, gated ? width : 0,
        kMode & 8 ? knobs.early * 32768 >> gated : knobs.early, int(weight.row_bytes * (gated ? 8 : 16)), (const char*)weight.codes,
        stream,
        {args.input, args.input_scales, int(weight.columns), args.type, args.quantised},
        tokens, input_offset, token_sums, ShortDivisor(share), ShortDivisor(most_tiles), kMaxTiles / most_tiles,
        args.gate, args.out, args.bias,
        weight.format == WeightFormat::fp8 ? static_cast<const float*>(weight.scales) : nullptr,
        int(weight.scale_row_stride)};
    device::launch(kernel, device::Shape{blocks, kThreads, shared_bytes}, context);
    return true;
  }
};

}  // namespace llm_kernels
