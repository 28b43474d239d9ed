// How a block attends over one work, on any matrix unit.
#pragma once

#include "portable/attention/batch.h"
#include "portable/attention/cache_tiles.h"
#include "portable/attention/paged_key.h"

namespace llm_kernels::attention {

// A step has three phases, with a barrier after each of the first two:
//
// 1. Each warp scores its own keys against all rows, and publishes each row's largest logit.
// 2. All take the same new peaks from those, and put their weights into shared memory.
// 3. Each warp adds the values of one slice of the channels. Where slices are fewer than warps,
//    groups of warps divide the keys, and their sums are added at the end.
//
// Keys and values go from global memory straight into the same registers in turn, and their first
// loads start ahead of their phase. Head sizes are only the bounds of loops.
//
// T is the type of the products, which for an fp8 cache is fp16.
template <class T, bool kFp8, bool kTall>
class FlashBlock {
 public:
  static constexpr int kThreads = Survey::kMaxThreads, kWarps = kThreads / device::kWarp;
  // 64 rows would spill on RDNA, and leave a CU of CDNA only one block.
  static constexpr int kRowTiles = kTall ? 2 : 1, kRows = kRowTiles * kTileRows;
  // The keys of a step. HIP's host pass does not know its width, so 32 and 64 must give the same.
  // An fp8 decode has twice the keys, for the same bytes: on an H200 that saves a quarter of its
  // time.
  static constexpr int kStep = max(kFp8 && !kTall ? 256 : 128, kWarps* kTileRows);

 private:
  static constexpr int kWarpKeys = kStep / kWarps, kKeyTiles = kWarpKeys / kTileRows;
  static constexpr int kMaxSize = kTall ? kMaxPrefillSize : kMaxLatentSize;
  static constexpr int kMaxValueSize = kTall ? kMaxPrefillSize : kMaxWideSize;
  static constexpr int kValueTiles = kMaxValueSize / kTileRows / kWarps;
  static constexpr int kValueSlices = kTall || kFp8 ? 2 : 1;  // that a warp loads at once
  static constexpr int kItem = kFp8 ? 1 : 2;
  static constexpr int kOffsetStages = 2, kResultRows = kTall ? 16 : 8;
  // Keeps small weights clear of fp16's subnormals, which some units take for 0.
  static constexpr float kWeightScale = std::is_same_v<T, F16> ? 0x1p15f : 1;

  using Keys = KeyBand<T, kFp8, kKeyTiles>;
  using Values = ValueSlice<T, kFp8, kValueTiles>;
  using KeyMask = std::conditional_t<(kWarpKeys > 32), uint64_t, uint32_t>;  // of a warp's keys
  using Scores = TileSums[kRowTiles][kKeyTiles];

  // Rows of kDepths numbers, to be held.
  template <int kDepths>
  struct Operand {
    Pack<T, 8> pieces[kDepths / 8][kRows + 2];  // padded, for the banks

    template <int N>
    DEVICE void put(int row, unsigned depth, const Pack<T, N>& part) {
      reinterpret_cast<Pack<T, N>*>(&pieces[depth / 8][row])[depth % 8 / N] = part;
    }

    DEVICE HeldTile<T> tile(int row_tile, unsigned first_depth) const {
      return tile_of<HeldTile<T>>([&](int row, unsigned depth) {
        return pieces[first_depth / 8 + depth / 8][row_tile * kTileRows + row];
      });
    }
  };

 public:
  struct Shared {
    Work work;
    union {
      Operand<kMaxSize> queries;
      alignas(16) float results[kResultRows][kMaxValueSize + 4];  // a slice for each warp
    };
    Operand<kStep> weights;
    alignas(16) uint32_t offsets[kOffsetStages][kStep];
    alignas(16) float of_warps[kRows][kWarps];  // a step's largest logits, and at last the totals
    float factors[kRows];                       // from a product to its logit
    float peaks[kRows];
  };

  DEVICE FlashBlock(const Batch& batch, Shared& shared)
      : batch_(batch), shared_(shared), work_(shared.work) {
    const int last_slice = (int(batch.args.cache.values.size) - 1) / Values::kChannels;
    slices_log_ = 32 - device::leading_zeros(uint32_t(last_slice));
    for_rows([&](int tile, int own, int) { peaks_[tile][own] = kNoPeak; });
  }

  DEVICE void attend() {
    PagedKey next = look_up(work_.first_step);
    const PagedKey second = look_up(work_.first_step + work_.parts);
    stage_queries();
    publish(next, 0);
    next = second;
    device::barrier();

    Keys keys;
    Values values[kValueSlices];
    load_keys(keys, 0, 0);
#pragma unroll 1
    for (int step = work_.first_step, stage = 0; step < work_.end_step; step += work_.parts) {
      const int next_stage = stage ^ 1;
      Scores scores = {};
      multiply_keys(keys, stage, step * kStep, scores);
      load_values(values, stage, own_first_key());
      to_logits(stage, step * kStep, scores);
      device::barrier();

      publish(next, next_stage);
      next = look_up(step + 2 * work_.parts);
      weigh(scores);
      device::barrier();

      add_values(values, stage, step * kStep);
      load_keys(keys, next_stage, 0);
      stage = next_stage;
    }
  }

  DEVICE void store(const Partials& partials, Divisor row_quads) const {
    const float value_scale = cache_scale(batch_.args.cache.values, work_.kv_head);
    for_rows([&](int tile, int own, int row) INLINED {
      const float total = across_row(totals_[tile][own], [](float a, float b) { return a + b; });
      if (first_own_key() != 0) return;
      shared_.of_warps[row][warp_] = total;
      if (warp_ == 0) shared_.peaks[row] = peaks_[tile][own];
    });
#pragma unroll 1
    for (int first_row = 0; first_row < work_.rows; first_row += kResultRows) {
      if (first_row > 0) device::barrier();
      share_sums(first_row);
      device::barrier();
      const int quads = min(work_.rows - first_row, kResultRows) * int(row_quads.value());
#pragma unroll 1
      for (int own = device::thread(); own < quads; own += kThreads) {
        const Quotient<int32_t> place = row_quads.divide(own);
        const int row = first_row + place.whole, channel = 4 * place.rest;
        const Quad quad = add_groups(row, channel);
        if (work_.parts > 1) {
          quad.sums.store(partials.sums_of(batch_, work_.slot, row) + channel);
          if (channel == 0) partials.mass_of(batch_, work_.slot, row) = quad.mass;
        } else {
          store_quad(batch_, work_.row(batch_, row), channel, quad, value_scale);
        }
      }
    }
  }

 private:
  // Calls visit(row tile, own row, row of the work) for each of the lane's rows.
  template <class Visit>
  static DEVICE void for_rows(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kOwnRows; ++i) {
      const int tile = i / kOwnRows, own = i % kOwnRows;
      visit(tile, own, tile * kTileRows + row_in_tile(own));
    }
  }

  // Calls visit() with the cache's fp8 format as a constant.
  template <class Visit>
  DEVICE void with_format(Visit visit) const {
    if constexpr (kFp8) {
      if (batch_.args.cache.format == Fp8::e4m3fnuz)
        return visit(std::integral_constant<Fp8, Fp8::e4m3fnuz>{});
    }
    visit(std::integral_constant<Fp8, Fp8::e4m3fn>{});
  }

  // The warp's share of the third phase: one slice, of kTileDepth keys in every key_stride().
  DEVICE int own_channel() const { return (warp_ & ((1 << slices_log_) - 1)) * Values::kChannels; }
  DEVICE int own_first_key() const { return (warp_ >> slices_log_) * kTileDepth; }
  DEVICE int key_stride() const { return kWarps * kTileDepth >> slices_log_; }

  DEVICE PagedKey look_up(int step) const {
    return {batch_, entry(batch_.args.block_table, work_.sequence, 0),
            step * kStep + int(unsigned(device::thread()) % kStep)};
  }

  DEVICE void publish(const PagedKey& key, int stage) const {
    if (device::thread() >= kStep) return;
    shared_.offsets[stage][device::thread()] =
        key.offset(batch_.keys, key.is_in(batch_, work_.any));
  }

  // Rows and channels that the work lacks become zeros.
  DEVICE void stage_queries() const {
    constexpr int kLanes = 16;  // for a row
    const int size = int(batch_.args.cache.keys.size), first = lane() % kLanes * 8;
    const int padded = (size + Keys::kLoadChannels - 1) & -Keys::kLoadChannels;
    const bool rescales = kFp8 && batch_.args.type == Float::bf16;
    const float factor = score_factor(batch_.args, work_.kv_head);
#pragma unroll 1
    for (int row = device::thread() / kLanes; row < kRows; row += kThreads / kLanes) {
      const uint32_t offset = work_.offset(batch_, batch_.queries, row);
      const char* query = batch_.queries.data + uint64_t{offset} * batch_.queries.unit;
      const auto load = [&](int channel) {
        return Pack<T, 8>::load_or_zeros(reinterpret_cast<const T*>(query) + channel,
                                         offset != RowMap::kNone && channel < size);
      };
      QueryRange range;
      if (rescales) {
#pragma unroll 1
        for (int channel = first; channel < size; channel += 8 * kLanes) {
          const Pack<T, 8> piece = load(channel);
#pragma unroll
          for (int i = 0; i < 4; ++i) range.include(piece.words[i]);
        }
        range.exponent = lanes_max<kLanes>(range.exponent);
      }
#pragma unroll 1
      for (int channel = first; channel < padded; channel += 8 * kLanes) {
        const Pack<T, 8> piece = load(channel);
#pragma unroll
        for (int at = 0; at < 8; at += kPieceWidth) {
          Pack<T, kPieceWidth> part;
#pragma unroll
          for (int i = 0; i < kPieceWidth / 2; ++i) {
            const uint32_t pair = piece.words[at / 2 + i];
            part.words[i] = rescales ? range.to_f16(pair) : pair;
          }
          shared_.queries.put(row, Keys::depth_of(channel + at), part);
        }
      }
      if (first == 0) shared_.factors[row] = rescales ? factor * range.factor() : factor;
    }
  }

  DEVICE void load_keys(Keys& keys, int stage, int channel) const {
    const char* head = head_of<kItem>(batch_.args.cache.keys, work_.kv_head);
    keys.load({batch_.keys, head, shared_.offsets[stage]}, warp_ * kWarpKeys, channel);
  }

  DEVICE void load_values(Values (&values)[kValueSlices], int stage, int first_key) const {
    const char* head = head_of<kItem>(batch_.args.cache.values, work_.kv_head);
#pragma unroll
    for (int n = 0; n < kValueSlices; ++n) {
      const int key = first_key + n * key_stride();
      // A warp with no such keys loads from past the end of the rows, which loads nothing.
      values[n].load({batch_.values, head, shared_.offsets[stage]}, key & (kStep - 1),
                     key < kStep ? own_channel() : kMaxValueSize);
    }
  }

  // Also publishes the warp's largest in each row.
  DEVICE void to_logits(int stage, int step_key, Scores& scores) const {
    const int first_key = step_key + warp_ * kWarpKeys, watched = lane() % kWarpKeys;
    const bool is_present = shared_.offsets[stage][warp_ * kWarpKeys + watched] != RowMap::kNone;
    const KeyMask present = KeyMask(device::ballot(is_present));
    const bool masked = device::ballot(!is_present || !work_.all.holds(first_key + watched));

    for_rows([&](int tile, int own, int row) INLINED {
      const float factor = shared_.factors[row];
      for_scores(scores[tile], own, [&](float& score, int) { score *= factor; });
    });
    if (batch_.args.softcap > 0) {
#pragma unroll
      for (int i = 0; i < kRowTiles * kKeyTiles; ++i) {
        cap_scores(scores[i / kKeyTiles][i % kKeyTiles].values, batch_.args.softcap);
      }
    }
    if (masked) {
      for_rows([&](int tile, int own, int row) INLINED {
        const KeyRange range = work_.seen_by(batch_, row);
        KeyMask seen = range.bits_from(first_key);
        if constexpr (kWarpKeys > 32) seen |= KeyMask{range.bits_from(first_key + 32)} << 32;
        const KeyMask visible = (present & seen) >> first_own_key();
        for_scores(scores[tile], own, [&](float& score, int key) {
          if (!(visible >> key & 1)) score = -INFINITY;
        });
      });
    }
    for_rows([&](int tile, int own, int row) INLINED {
      float top = kNoPeak;
      for_scores(scores[tile], own, [&](float score, int) { top = device::fmax(top, score); });
      top = across_row(top, [](float a, float b) { return device::fmax(a, b); });
      if (first_own_key() == 0) shared_.of_warps[row][warp_] = top;
    });
  }

  // Calls visit(score, key) for one of the lane's rows. Keys count from the lane's first.
  template <class Visit>
  static DEVICE void for_scores(TileSums (&tiles)[kKeyTiles], int own, Visit visit) {
#pragma unroll
    for (int i = 0; i < kKeyTiles * kRowSums; ++i) {
      const int tile = i / kRowSums, n = i % kRowSums;
      visit(tiles[tile].values[TileSums::index(own, n)], tile * kTileRows + n);
    }
  }

  // `keys` holds the first band.
  DEVICE void multiply_keys(Keys& keys, int stage, int step_key, Scores& scores) const {
    if (step_key + warp_ * kWarpKeys >= work_.any.end) return;
    const int size = int(batch_.args.cache.keys.size);
#pragma unroll 1
    for (int first = 0;;) {
      with_format([&](auto format) INLINED {
#pragma unroll
        for (int d = 0; d < Keys::kDepthTiles; ++d) {
          const int loaded_with = d / Keys::kLoadTiles * Keys::kLoadChannels;
          if (loaded_with > 0 && first + loaded_with >= size) continue;
          LoadedTile<T> tiles[kKeyTiles];
#pragma unroll
          for (int k = 0; k < kKeyTiles; ++k)
            tiles[k] = keys.template tile<decltype(format)::value>(k, d);
#pragma unroll
          for (int r = 0; r < kRowTiles; ++r) {
            const HeldTile<T> queries = shared_.queries.tile(r, first + d * kTileDepth);
#pragma unroll
            for (int k = 0; k < kKeyTiles; ++k) scores[r][k].add_product(queries, tiles[k]);
          }
        }
      });
      if ((first += Keys::kChannels) >= size) return;
      load_keys(keys, stage, first);
    }
  }

  DEVICE void weigh(Scores& scores) {
    constexpr int kRun = min(kRowSums, 8);
    for_rows([&](int tile, int own, int row) INLINED {
      float peak = peaks_[tile][own];
#pragma unroll
      for (int w = 0; w < kWarps; ++w) peak = device::fmax(peak, shared_.of_warps[row][w]);
      const float decay = device::fast_exp2(peaks_[tile][own] - peak);
      float total = 0, run[kRun];
      for_scores(scores[tile], own, [&](float score, int key) INLINED {
        const float weight = device::fast_exp2(score - peak);
        total += weight, run[key % kRun] = weight * kWeightScale;
        if (key % kRun < kRun - 1) return;
        shared_.weights.put(row, warp_ * kWarpKeys + first_own_key() + key - (kRun - 1),
                            Pack<T, kRun>::round(run));
      });
      peaks_[tile][own] = peak;
      totals_[tile][own] = device::fma(totals_[tile][own], decay, total);
#pragma unroll
      for (int i = 0; i < kValueTiles * kRowSums; ++i) {
        sums_[tile][i / kRowSums].values[TileSums::index(own, i % kRowSums)] *= decay;
      }
    });
  }

  // `values` holds the warp's first keys.
  DEVICE void add_values(Values (&values)[kValueSlices], int stage, int step_key) {
    if (own_channel() >= int(batch_.args.cache.values.size)) return;
    const int end = min(work_.any.end - step_key, kStep);
#pragma unroll 1
    for (int first = own_first_key();;) {
#pragma unroll
      for (int n = 0; n < kValueSlices; ++n, first += key_stride()) {
        if (first >= end) continue;
        HeldTile<T> weights[kRowTiles];
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) weights[r] = shared_.weights.tile(r, first);
        with_format([&](auto format) INLINED {
#pragma unroll
          for (int c = 0; c < kValueTiles; ++c) {
            const LoadedTile<T> tile = values[n].template tile<decltype(format)::value>(c);
#pragma unroll
            for (int r = 0; r < kRowTiles; ++r) sums_[r][c].add_product(weights[r], tile);
          }
        });
      }
      if (first >= end) return;
      load_values(values, stage, first);
    }
  }

  // Of kResultRows rows.
  DEVICE void share_sums(int first_row) const {
    for_rows([&](int tile, int own, int row) INLINED {
      if (unsigned(row - first_row) >= kResultRows) return;
      float* slice = shared_.results[row - first_row] + warp_ * Values::kChannels;
#pragma unroll
      for (int i = 0; i < kRowSums * kValueTiles; ++i) {
        const int sum = TileSums::index(own, i / kValueTiles), c = i % kValueTiles;
        slice[Values::channel_of(c, TileSums::place(sum).loaded_row)] = sums_[tile][c].values[sum];
      }
    });
  }

  DEVICE Quad add_groups(int row, int channel) const {
    float total = 0, sums[4] = {};
#pragma unroll
    for (int w = 0; w < kWarps; ++w) total += shared_.of_warps[row][w];
#pragma unroll 1
    for (; channel < kMaxValueSize; channel += Values::kChannels << slices_log_) {
      const auto part =
          Pack<float, 4>::load(shared_.results[unsigned(row) % kResultRows] + channel);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = device::fma(part[i], 1 / kWeightScale, sums[i]);
    }
    return {Pack<float, 4>::round(sums), {shared_.peaks[row], total}};
  }

  const Batch& batch_;
  Shared& shared_;
  const Work& work_;
  const int warp_ = uniform_warp();
  int slices_log_;
  float peaks_[kRowTiles][kOwnRows];        // the same in every warp
  float totals_[kRowTiles][kOwnRows] = {};  // of the lane's keys
  TileSums sums_[kRowTiles][kValueTiles] = {};
};

}  // namespace llm_kernels::attention
