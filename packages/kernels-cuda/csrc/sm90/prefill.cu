// Attention for tall tiles on wgmma.
#include <cstring>

#include "attention/kernels.h"
#include "ptx/convert.h"
#include "ptx/wgmma.h"
#include "sm90/pipeline.h"

namespace llm_kernels {
namespace {

struct ClearCounter : Kernel {
  static constexpr int kThreads = kAnyWarp;
  int32_t* counter;

  DEVICE void operator()(Shared&) const {
    await_inputs(counter);
    if (device::thread() == 0) *counter = 0;
  }
};

// A block stays on its SM, and takes the next work from a counter. Its first warpgroup copies
// queries, keys and values into three rings. It uses cp.async and not TMA, which serves any page
// size and puts zeros in the place of unwritten rows. The other two warpgroups have 64 rows each.
//
// They take turns on the tensor cores. In its turn, one starts the scores of a step and the product
// of the last step's weights with their values, and it then does the softmax while the other has
// its turn. This runs on from one work into the next, so that a short one leaves no gap.
template <class T, class Config>
struct WgmmaAttention : Kernel {
  static constexpr int kSize = Config::kSize, kKeys = Config::kKeys, kRows = 128;
  static constexpr int kThreads = 3 * kWarpgroup, kResidentBlocks = 1, kConsumerWarps = 8;
  static constexpr int kLines = ceil_div(kSize * sizeof(T), kSwizzleBytes);
  static constexpr int kWarpKeys = kKeys / 4;  // that a producer warp copies
  static constexpr int kStages = Config::kStages;
  // The producer is at most four works ahead of the one whose results are being stored.
  static constexpr int kWorks = 8;
  static constexpr int kFirstTurnBarrier = Plan<kWarpgroup>::kBarrier + 1;

  template <int kHeight>
  struct Stage {
    SwizzledTile<T, kHeight> lines[kLines];
  };
  using QueryRing = Pipeline<Stage<kRows>, Config::kQueryStages>;
  using KeyRing = Pipeline<Stage<kKeys>, kStages>;
  using Present = Pack<float, kKeys / 32>;  // its words have a bit for each key
  struct Shared {
    QueryRing queries;
    KeyRing keys, values;
    Plan<kWarpgroup> plan;
    Work works[kWorks];
    Present present[kStages];
    int32_t next_work;
  };

  Batch batch;
  Partials partials;
  int32_t* counter;  // of the works taken after each block's first
  int flags;

  // As copy_rows(), from fp8 codes through registers.
  static DEVICE void widen_rows(Stage<kKeys>& stage, const char* own, int size) {
    constexpr int kRowLanes = min(4 * kLines, 8), kRowsAtOnce = device::kWarp / kRowLanes;
    constexpr int kRowLoads = 4 * kLines / kRowLanes, kLoads = kWarpKeys / kRowsAtOnce * kRowLoads;
    const auto row_of = [](int i) { return i / kRowLoads * kRowsAtOnce + lane() / kRowLanes; };
    const auto channel_of = [](int i) {
      return 16 * (i % kRowLoads * kRowLanes + lane() % kRowLanes);
    };
    Pack<T, 8> codes[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const char* from = address_from_lane(own, row_of(i));
      codes[i] = {};
      if (from && channel_of(i) < size)
        codes[i] = load_once(reinterpret_cast<const T*>(from + channel_of(i)));
    }
    device::keep_load_order();
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      Pack<T, 8> wide;
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const Pack<F16, 2> pair{
            {widen_e4m3x2(codes[i / 2].words[i % 2 * 2 + w / 2] >> w % 2 * 16)}};
        wide.words[w] = std::is_same_v<T, F16> ? pair.words[0]
                                               : __byte_perm(device::bits_of(pair[0]),
                                                             device::bits_of(pair[1]), 0x7632);
      }
      const int channel = channel_of(i / 2) + i % 2 * 8, row = warp() * kWarpKeys + row_of(i / 2);
      reinterpret_cast<Pack<T, 8>&>(stage.lines[channel / 64].at(row, channel % 64)) = wide;
    }
  }

  template <bool kFp8>
  static DEVICE void copy_keys(Stage<kKeys>& stage, const char* own, int size) {
    if constexpr (kFp8) {
      widen_rows(stage, own, size);
    } else {
      copy_rows<kWarpKeys>(stage.lines, warp() * kWarpKeys, own, 0, size * sizeof(T));
    }
  }

  // Each step's keys are followed by the values of the step before, as the consumers use them.
  template <bool kFp8>
  DEVICE void produce(Shared& shared) const {
    const KvCache& cache = batch.args.cache;
    constexpr int kItem = kFp8 ? 1 : sizeof(T);
    typename QueryRing::Cursor query_at;
    typename KeyRing::Cursor key_at, value_at;
    const char* value = nullptr;
    bool owes_values = false;
    const auto copy_values = [&] {
      if (!owes_values) return;
      copy_keys<kFp8>(shared.values.await_empty(value_at), value, int(cache.values.size));
      shared.values.commit(value_at);
      value_at.advance();
    };

#pragma unroll 1
    for (unsigned n = 0, number = device::block();; ++n) {
      Work& work = shared.works[n % kWorks];
      shared.plan.find(batch, number, work);
      const auto look_up = [&](int step) {
        return PagedKey(batch, work, step * kKeys + warp() * kWarpKeys + lane(),
                        lane() < kWarpKeys && step < work.end_step);
      };
      if (work.rows == 0) break;
      PagedKey next = look_up(work.first_step);
      copy_rows<device::kWarp>(shared.queries.await_empty(query_at).lines, warp() * device::kWarp,
                               query_address(batch, work, device::thread()), 0,
                               int(cache.keys.size) * sizeof(T));
      shared.queries.commit(query_at);
      query_at.advance();

      int32_t taken = 0;
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step) {
        const PagedKey key = next;
        next = look_up(step + 1);
        const uint32_t present = device::ballot(key.present(batch));
        Stage<kKeys>& stage = shared.keys.await_empty(key_at);
        using Bits = std::conditional_t<kWarpKeys == 32, uint32_t, uint16_t>;
        if (lane() == 0)
          std::memcpy(reinterpret_cast<Bits*>(&shared.present[key_at.stage]) + warp(), &present,
                      sizeof(Bits));
        copy_keys<kFp8>(stage, key.address(batch, cache.keys, work.kv_head, kItem),
                        int(cache.keys.size));
        shared.keys.commit(key_at);
        key_at.advance();
        if (step + 1 == work.end_step && device::thread() == 0) {
          Pairing{true}.second_awaits_first();
          taken = atomicAdd(counter, 1);
        }
        copy_values();
        value = key.address(batch, cache.values, work.kv_head, kItem);
        owes_values = true;
      }
      if (device::thread() == 0) shared.next_work = device::blocks() + taken;
      shared.plan.sync();
      number = shared.next_work;
    }
    shared.queries.await_empty(query_at);
    shared.queries.commit(query_at);
    copy_values();
    cp_async_commit();
    cp_async_wait<0>();
  }

  struct Consumer {
    const WgmmaAttention& kernel;
    Shared& shared;
    const int group = device::shuffle(warp() / 4, 0) - 1;
    typename QueryRing::Cursor query_at;
    typename KeyRing::Cursor key_at, value_at;
    unsigned works = 0;  // begun

    // Of the work whose scores come next.
    int step, end_step;
    KeyRange seen[2];
    float factor;
    OnlineSoftmax softmax;

    float scores[kKeys / 2], sums[kSize / 2], decays[2];
    uint32_t weights[kKeys / 16][4];

    static DEVICE int row(int half) { return 16 * (warp() - 4) + 8 * half + fragment_row(); }

    DEVICE bool begin_work() {
      shared.queries.wait(query_at);
      const Work& work = shared.works[works++ % kWorks];
      if (device::shuffle(work.rows, 0) == 0) return false;
      step = device::shuffle(work.first_step, 0), end_step = device::shuffle(work.end_step, 0);
      factor = score_factor(kernel.batch.args, work.kv_head);
      for (int half = 0; half < 2; ++half) seen[half] = work.seen_by(kernel.batch, row(half));
      softmax = {};
      return true;
    }

    DEVICE void start_scores() {
      const auto queries = k_major(shared.queries.stages[query_at.stage].lines[0], 0, 64 * group);
      const auto keys = k_major(shared.keys.stages[key_at.stage].lines[0], 0);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kSize / 16; ++k) {
        const int line = k / 4 * kSwizzleBytes, within = k % 4 * kStepBytes;
        wgmma(scores, queries.plus(line * kRows + within), keys.plus(line * kKeys + within), k > 0);
      }
      wgmma_commit();
    }

    DEVICE void start_sums(bool accumulate) {
      const auto values = mn_major(shared.values.stages[value_at.stage].lines, 0);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kKeys / 16; ++k) {
        wgmma(sums, weights[k], values.plus(16 * k * kSwizzleBytes), accumulate || k > 0);
      }
      wgmma_commit();
    }

    // Follows the wait for the scores.
    DEVICE void weigh() {
      pin(scores);
      const Present present = shared.present[key_at.stage];
      shared.keys.release(key_at);
      key_at.advance();
      if (step + 1 == end_step) {
        shared.queries.release(query_at);
        query_at.advance();
      }
      // A plain factor joins the subtraction of the peak, in one instruction.
      const float softcap = kernel.batch.args.softcap;
      const bool plain = softcap == 0 && factor > 0;
      if (!plain) {
        scale_rows(scores, {factor, factor});
        if (softcap > 0) cap_scores(scores, softcap);
      }
      mask_scores(scores, step++ * kKeys, present.words, seen);
      softmax.step(scores, plain ? factor : 1, decays);
      pin(scores);
    }

    DEVICE void finish_sums() {
      wgmma_wait<0>();
      pin(sums);
#pragma unroll
      for (auto& operand : weights) pin(operand);
      shared.values.release(value_at);
      value_at.advance();
    }

    DEVICE void store(const Work& work, const OnlineSoftmax& ended) {
      const Batch& batch = kernel.batch;
      const int size = int(batch.args.cache.values.size), column = 2 * fragment_part();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Mass mass{ended.peaks[half], ended.total(half)};
        const bool exists = row(half) < work.rows, leads = exists && column == 0;
        const float* own = sums + 2 * half;
        if (work.parts > 1) {
          if (leads) kernel.partials.masses[Partials::place(batch, work.slot, row(half))] = mass;
          float* to = kernel.partials.sums_of(batch, work.slot, row(half)) + column;
#pragma unroll
          for (int n = 0; n < kSize / 8; ++n) {
            if (exists && 8 * n < size)
              Pack<float, 2>::round({own[4 * n], own[4 * n + 1]}).store(to + 8 * n);
          }
          continue;
        }
        // Two lanes trade pairs, so that a row's four lanes fill a sector of 32 bytes.
        const RowOutput out(batch, work, min(row(half), work.rows - 1), mass, leads);
        const bool odd = lane() % 2;
        const auto pair = [&](int n) {
          return Pack<T, 2>::of([&](int c) { return own[4 * n + c] * out.factor(); }).words[0];
        };
#pragma unroll
        for (int n = 0; n < kSize / 8; n += 2) {
          const uint32_t first = pair(n), second = pair(n + 1);
          const uint32_t traded = device::shuffle_xor(odd ? first : second, 1);
          const int channel = 8 * n + (odd ? column + 6 : column);
          if (exists && channel < size)
            out.store(channel, odd ? traded : first, odd ? second : traded);
        }
      }
    }

    DEVICE void await_turn() const {
      if (kernel.flags & 2) named_barrier_sync(kFirstTurnBarrier + group, 2 * kWarpgroup);
    }
    DEVICE void pass_turn() const {
      if (kernel.flags & 2) named_barrier_arrive(kFirstTurnBarrier + 1 - group, 2 * kWarpgroup);
    }

    DEVICE void run() {
      if (!begin_work()) return;
      if (group == 1) pass_turn();
      shared.keys.wait(key_at);
      fence_async_shared();
      start_scores();
      wgmma_wait<0>();
      weigh();
      round_weights<T>(scores, weights);

      OnlineSoftmax ended;
      bool accumulate = false;
#pragma unroll 1
      while (true) {
        const bool ends = step == end_step;  // whether the weights are their work's last
        if (ends) {
          ended = softmax;
          if (!begin_work()) break;
        }
        shared.keys.wait(key_at);
        shared.values.wait(value_at);
        if (kernel.flags & 1) fence_async_shared();
        await_turn();
        start_scores();
        start_sums(accumulate);
        pass_turn();
        wgmma_wait<1>();
        weigh();
        // This passes at once. Without its branch, ptxas waits for the sums ahead of the softmax.
        shared.values.wait(value_at);
        finish_sums();
        round_weights<T>(scores, weights);
        if (ends) {
          store(shared.works[(works - 2) % kWorks], ended);
        } else if (!(kernel.flags & 4) || device::ballot(decays[0] != 1 || decays[1] != 1)) {
          scale_rows(sums, decays);
        }
        accumulate = !ends;
      }
      shared.values.wait(value_at);
      if (kernel.flags & 1) fence_async_shared();
      start_sums(accumulate);
      finish_sums();
      store(shared.works[(works - 2) % kWorks], ended);
      if (group == 0) await_turn();  // which the other has passed once more
    }
  };

  DEVICE void operator()(Shared& shared) const {
    prefetch_table(batch.args);
    shared.queries.init(kConsumerWarps, kWarpgroup);
    shared.keys.init(kConsumerWarps, kWarpgroup);
    shared.values.init(kConsumerWarps, kWarpgroup);
    Pairing{true}.second_awaits_inputs();
    if (device::shuffle(warp(), 0) < 4) {
      shrink_registers<Config::kProducerRegisters>();
      shared.plan.make(batch);
      batch.args.cache.quantised ? produce<true>(shared) : produce<false>(shared);
      Pairing{true}.second_awaits_first();
    } else {
      grow_registers<(504 - Config::kProducerRegisters) / 2>();
      Consumer{*this, shared}.run();
    }
  }
};

template <int kChannels, int kStepKeys, int kKeyStages, int kQueries>
struct Prefill {
  static constexpr int kSize = kChannels, kKeys = kStepKeys;
  static constexpr int kStages = kKeyStages, kQueryStages = kQueries;
  static constexpr int kProducerRegisters = kSize > 128 ? 56 : 72;
};

using Prefill64 = Prefill<64, 128, 4, 2>;
using Prefill96 = Prefill<96, 128, 2, 2>;
using Prefill128 = Prefill<128, 128, 2, 2>;
using Prefill256 = Prefill<256, 64, 2, 1>;

constexpr int kMinPartKeys = 512;

template <class Config>
void launch_config(const AttentionArgs& args, QueryCounts queries, Context& context) {
  with_half_type(args.type, [&](auto element) {
    using Chosen = WgmmaAttention<decltype(element), Config>;
    const Tiling tiling{Chosen::kRows, Chosen::kKeys, kMinPartKeys, sm_count(context)};
    const Batch batch = make_batch(args, queries, tiling, context);
    const Partials partials = make_partials(batch, context);
    auto* counter = static_cast<int32_t*>(context.scratch(sizeof(int32_t)));
    device::launch(ClearCounter{{}, counter}, 1, ClearCounter::kThreads, context);
    device::launch(Chosen{{}, batch, partials, counter, knob("K_FLAGS", 3)}, tiling.slots,
                   Chosen::kThreads, context);
    launch_merge(batch, partials, context);
  });
}

}  // namespace

void launch_prefill_sm90(const AttentionArgs& args, QueryCounts queries, Context& context) {
  const int64_t size = max(args.cache.keys.size, args.cache.values.size);
  if (size <= 64) return launch_config<Prefill64>(args, queries, context);
  if (size <= 96) return launch_config<Prefill96>(args, queries, context);
  if (size <= 128) return launch_config<Prefill128>(args, queries, context);
  launch_config<Prefill256>(args, queries, context);
}

}  // namespace llm_kernels
