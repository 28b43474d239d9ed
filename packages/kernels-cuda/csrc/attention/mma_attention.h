// Attention on mma.sync: every decode, and prefills where there is no wgmma.
#pragma once

#include "attention/kernels.h"
#include "ptx/convert.h"
#include "ptx/mbarrier.h"

namespace llm_kernels {

// A block takes one work at a time, and streams its keys and values through a ring of stages. Its
// warps divide a step by rows, by keys and by channels, as Config says. A warp has 16 rows, whose
// queries and sums stay in its registers. Warps that divide the channels add their scores through
// shared memory, and those that divide the keys add their sums at the end.
//
// T is the type of the products. An fp8 cache is widened to fp16, which takes one instruction for
// two codes, and each query is then scaled into the range of fp16.
template <class T, bool kFp8, class Config>
struct MmaAttention : Kernel {
  static constexpr int kRowWarps = Config::kRowWarps, kKeyWarps = Config::kKeyWarps;
  static constexpr int kChannelWarps = Config::kChannelWarps;
  static constexpr int kWarps = kRowWarps * kKeyWarps * kChannelWarps;
  static constexpr int kThreads = kWarps * device::kWarp, kResidentBlocks = Config::kResidentBlocks;
  static constexpr int kItem = kFp8 ? 1 : 2, kMaxStages = 4;
  static constexpr int kWarpKeys = max(Config::kWarpKeys, kFp8 ? 32 : 16);
  static constexpr int kRows = 16 * kRowWarps, kKeys = kWarpKeys * kKeyWarps;
  static constexpr int kWords = ceil_div(kWarpKeys, 32);  // with a bit for each of a warp's keys
  static constexpr int kWarpSize = Config::kSize / kChannelWarps;
  static constexpr int kWarpValueSize = Config::kValueSize / kChannelWarps;
  static constexpr int kSharers = kRowWarps * kChannelWarps;  // warps that use the same keys
  static constexpr bool kLatent = Config::kSize != Config::kValueSize;
  static constexpr bool kMayCluster = kRowWarps == 1 && !kLatent;

  template <int kChannels>
  using Lines = SwizzledTile<uint8_t, kKeys>[ceil_div(kChannels * kItem, kSwizzleBytes)];
  struct SeparateStage {
    Lines<Config::kSize> keys;
    Lines<Config::kValueSize> values;
  };
  union LatentStage {
    Lines<Config::kSize> keys, values;
  };
  using Stage = std::conditional_t<kLatent, LatentStage, SeparateStage>;

  // Takes the ring's place at the end of a work.
  struct Results {
    alignas(16) float sums[kKeyWarps][kRows][Config::kValueSize + 8];
    Mass masses[kKeyWarps][kRows];
  };

  struct alignas(Stage) Shared {  // the ring follows, and then a cluster's inbox
    Plan<kThreads> plan;
    Work work;
    uint32_t present[kMaxStages][kWarps][kWords];
    Mbarrier inbox_full;
    Pack<float, 4> scores[kChannelWarps > 1 ? kWarps * kWarpKeys / 8 : 1][device::kWarp];
  };

  Batch batch;
  Partials partials;
  Divisor row_quads;
  int stages, ring_bytes;
  int cluster;  // if above 1, there is one sequence, and a cluster has the parts of one tile

  struct Role {
    int channels = warp() % kChannelWarps;
    int keys = warp() / kChannelWarps % kKeyWarps;
    int rows = warp() / (kChannelWarps * kKeyWarps);

    DEVICE int first_key() const { return keys * kWarpKeys; }
    DEVICE int row(int half) const { return 16 * rows + 8 * half + fragment_row(); }
  };

  static DEVICE void sync_sharers() { kSharers > 1 ? device::barrier() : device::sync_warp(); }

  // The warp's queries as left operands, and the factors that turn their products into logits.
  struct Queries {
    uint32_t operands[kWarpSize / 16][4];
    float factors[2];

    // Of 16 channels, a lane's keys hold two pairs: adjacent in fp8, and else 8 apart.
    DEVICE void load(const Batch& batch, const Work& work, Role role) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const char* query = query_address(batch, work, role.row(half));
        const int first = role.channels * kWarpSize + fragment_part() * (kFp8 ? 4 : 2);
#pragma unroll
        for (int i = 0; i < kWarpSize / 8; ++i) {
          const int channel = first + i / 2 * 16 + i % 2 * (kFp8 ? 2 : 8);
          const bool exists = query && channel < int(batch.args.cache.keys.size);
          operands[i / 2][i % 2 * 2 + half] =
              exists ? *reinterpret_cast<const uint32_t*>(query + 2 * channel) : 0;
        }
      }
      factors[0] = factors[1] = score_factor(batch.args, work.kv_head);
    }

    DEVICE void convert_from_bf16() {
      constexpr uint32_t kOne = 127, kTarget = kOne + 14;  // biased exponents
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t exponent = 16;
#pragma unroll
        for (int i = 0; i < kWarpSize / 8; ++i) {
          const uint32_t word = operands[i / 2][i % 2 * 2 + half];
          exponent = max(exponent, max(word >> 7 & 0xFF, word >> 23 & 0xFF));
        }
        exponent = lanes_max<4>(exponent);
        const float scale = device::float_of((kOne + kTarget - exponent) << 23);
        factors[half] *= device::float_of((kOne + exponent - kTarget) << 23);
#pragma unroll
        for (int i = 0; i < kWarpSize / 8; ++i) {
          uint32_t& word = operands[i / 2][i % 2 * 2 + half];
          const Pack<Bf16, 2> pair{{word}};
          word = device::round_to_f16x2(pair[0] * scale, pair[1] * scale);
        }
      }
    }
  };

  // Each lane looks up one of the warp's keys, a step ahead of the copy. The sharers divide the
  // copying.
  struct Loader {
    const Batch& batch;
    const Work& work;
    Role role;
    int step;
    PagedKey keys[kWords];

    DEVICE void look_up() {
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const int own = 32 * w + lane();
        keys[w] = PagedKey(batch, work, step * kKeys + role.first_key() + own,
                           own < kWarpKeys && step < work.end_step);
      }
    }

    DEVICE void fill(Stage& stage, uint32_t (&present)[kWords]) {
      if (step < work.end_step) {
        constexpr int kCount = kWarpKeys / kSharers;
        const int first = (role.rows * kChannelWarps + role.channels) * kCount;
#pragma unroll
        for (int w = 0; w < kWords; ++w) {
          const uint32_t bits = device::ballot(keys[w].present(batch));
          if (lane() == 0) present[w] = bits;
        }
        const PagedKey key = first < 32 ? keys[0] : keys[kWords - 1];
        ++step;
        look_up();
        const auto copy = [&](auto& lines, const PagedHeads& cache) {
          copy_rows<kCount>(lines, role.first_key() + first,
                            key.address(batch, cache, work.kv_head, kItem), first % 32,
                            int(cache.size) * kItem);
        };
        copy(stage.keys, batch.args.cache.keys);
        if constexpr (!kLatent) copy(stage.values, batch.args.cache.values);
      }
      cp_async_commit();
    }
  };

  template <int kLines>
  static DEVICE const void* chunk_of(SwizzledTile<uint8_t, kKeys> (&lines)[kLines], int key,
                                     unsigned chunk) {
    return &lines[chunk / 8].at(key, chunk % 8 * 16);
  }

  // The four sums of a product with 8 columns.
  template <int N>
  static DEVICE float (&octet(float (&sums)[N], int n))[4] {
    return reinterpret_cast<float (&)[4]>(sums[4 * n]);
  }

  static DEVICE void score(Stage& stage, Role role, const Queries& queries,
                           float (&scores)[kWarpKeys / 2]) {
#pragma unroll
    for (int k = 0; k < kWarpSize / 16; ++k) {
      const int chunk = (role.channels * kWarpSize / 16 + k) * kItem;
#pragma unroll
      for (int first = 0; first < kWarpKeys; first += 32 / kItem) {
        const int key = role.first_key() + first;
        uint32_t words[4];
        if constexpr (kFp8) {
          load_matrices<false>(words, chunk_of(stage.keys, key + lane(), chunk));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            multiply_add<T>(octet(scores, first / 8 + i), queries.operands[k],
                            widen_e4m3x2(words[i]), widen_e4m3x2(words[i] >> 16));
          }
        } else {
          load_matrices<false>(words, chunk_of(stage.keys, key + lane() / 16 * 8 + lane() % 8,
                                               chunk + lane() / 8 % 2));
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            multiply_add<T>(octet(scores, first / 8 + i), queries.operands[k], words[2 * i],
                            words[2 * i + 1]);
          }
        }
      }
    }
  }

  static DEVICE void add_channel_warps(Shared& shared, Role role, float (&scores)[kWarpKeys / 2]) {
    constexpr int kOctets = kWarpKeys / 8;
#pragma unroll
    for (int n = 0; n < kOctets; ++n) {
      shared.scores[warp() * kOctets + n][lane()] = Pack<float, 4>::round(octet(scores, n));
    }
    device::barrier();
#pragma unroll
    for (int w = 0; w < kChannelWarps; ++w) {
#pragma unroll
      for (int n = 0; n < kOctets; ++n) {
        const Pack<float, 4> part =
            shared.scores[(warp() - role.channels + w) * kOctets + n][lane()];
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[4 * n + i] = w ? scores[4 * n + i] + part[i] : part[i];
      }
    }
  }

  // In fp8, of 16 channels one octet of the sums has the even ones and the next the odd ones.
  static DEVICE void add_values(Stage& stage, Role role,
                                const uint32_t (&weights)[kWarpKeys / 16][4],
                                float (&sums)[kWarpValueSize / 2]) {
    constexpr int kChunks = kWarpValueSize * kItem / 16;
#pragma unroll
    for (int k = 0; k < kWarpKeys / 16; ++k) {
#pragma unroll
      for (int first = 0; first < kChunks; first += 2) {
        uint32_t words[4];
        load_matrices<true>(words, chunk_of(stage.values, role.first_key() + 16 * k + lane() % 16,
                                            role.channels * kChunks + first + lane() / 16));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (kFp8) {
            const uint32_t low = __byte_perm(words[2 * i], 0, 0x3120);
            const uint32_t high = __byte_perm(words[2 * i + 1], 0, 0x3120);
#pragma unroll
            for (int odd = 0; odd < 2; ++odd) {
              multiply_add<T>(octet(sums, 2 * (first + i) + odd), weights[k],
                              widen_e4m3x2(low >> 16 * odd), widen_e4m3x2(high >> 16 * odd));
            }
          } else {
            multiply_add<T>(octet(sums, first + i), weights[k], words[2 * i], words[2 * i + 1]);
          }
        }
      }
    }
  }

  static DEVICE void publish(Results& results, const Work& work, Role role,
                             const OnlineSoftmax& softmax,
                             const float (&sums)[kWarpValueSize / 2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = role.row(half);
      const Mass mass{softmax.peaks[half], softmax.total(half)};
      if (row >= work.rows) continue;
      if (role.channels == 0 && fragment_part() == 0) results.masses[role.keys][row] = mass;
      float* to = results.sums[role.keys][row] + role.channels * kWarpValueSize;
#pragma unroll
      for (int n = 0; n < kWarpValueSize / 8; ++n) {
#pragma unroll
        for (int c = 0; c < 2; ++c) {
          const int column = 2 * fragment_part() + c;
          to[kFp8 ? n / 2 * 16 + 2 * column + n % 2 : 8 * n + column] = sums[4 * n + 2 * half + c];
        }
      }
    }
  }

  // Quad q of the tile goes to block q % cluster, whose inbox keeps all its parts together.
  DEVICE void send(Shared& shared, Quad* inbox, const Work& work, int number,
                   const Quad& quad) const {
    const int owner = number & (cluster - 1);
    const Quad& place = inbox[number - owner + work.part];
    shared.inbox_full.store_remote(owner, &place.sums, quad.sums.words);
    shared.inbox_full.store_remote(
        owner, &place.mass, {device::bits_of(quad.mass.peak), device::bits_of(quad.mass.total)});
  }

  DEVICE void merge_inbox(Shared& shared, const Quad* inbox, const Work& work, int quads) const {
    const int entries = (quads - work.part + cluster - 1) & -cluster;
    if (device::thread() == 0) shared.inbox_full.arrive_expect_tx(entries * sizeof(Quad));
    shared.inbox_full.wait_once();
    for (int first = 0; first < entries; first += kThreads) {
      const int own = first + device::thread();
      Quad quad;
      if (own < entries) quad = inbox[own];
      quad.add_lanes(cluster);
      if (own >= entries || own & (cluster - 1)) continue;
      const auto [row, column] = row_quads.divide(own + work.part);
      store_result(batch, work, row, 4 * column, quad);
    }
  }

  DEVICE void store(Shared& shared, const Results& results, const Work& work,
                    bool clustered) const {
    Quad* inbox = reinterpret_cast<Quad*>(reinterpret_cast<char*>(&shared + 1) + ring_bytes);
    const int quads = work.rows * int(row_quads.value());
    for (int number = device::thread(); number < quads; number += kThreads) {
      const auto [row, column] = row_quads.divide(number);
      const auto part = [&, row = row, column = column](int w) {
        return Quad{Pack<float, 4>::load(&results.sums[w][row][4 * column]),
                    results.masses[w][row]};
      };
      Quad quad = part(0);
#pragma unroll
      for (int w = 1; w < kKeyWarps; ++w) quad.add(part(w));
      if (clustered) {
        send(shared, inbox, work, number, quad);
      } else if (work.parts > 1) {
        quad.sums.store(partials.sums_of(batch, work.slot, row) + 4 * column);
        if (column == 0) partials.masses[Partials::place(batch, work.slot, row)] = quad.mass;
      } else {
        store_result(batch, work, row, 4 * column, quad);
      }
    }
    if (clustered) merge_inbox(shared, inbox, work, quads);
  }

  DEVICE void attend(Shared& shared, const Work& work) const {
    Stage* ring = reinterpret_cast<Stage*>(&shared + 1);
    const bool clustered = kMayCluster && cluster > 1 && work.parts > 1;
    const Role role;
    Loader loader{batch, work, role, work.first_step};
    loader.look_up();
    Queries queries;
    queries.load(batch, work, role);
#pragma unroll 1
    for (int at = 0; at < stages; ++at) loader.fill(ring[at], shared.present[at][warp()]);
    if (clustered) shared.inbox_full.init_in_cluster();
    if (kFp8 && batch.args.type == Float::bf16) queries.convert_from_bf16();

    const KeyRange seen[2] = {work.seen_by(batch, role.row(0)), work.seen_by(batch, role.row(1))};
    OnlineSoftmax softmax;
    float sums[kWarpValueSize / 2] = {};
#pragma unroll 1
    for (int step = work.first_step, at = 0; step < work.end_step; ++step) {
      stages == 2 ? cp_async_wait<1>() : stages == 3 ? cp_async_wait<2>() : cp_async_wait<3>();
      sync_sharers();
      if (kRowWarps == 1 || 16 * role.rows < work.rows) {
        float scores[kWarpKeys / 2] = {}, decays[2];
        score(ring[at], role, queries, scores);
        scale_rows(scores, queries.factors);
        if constexpr (kChannelWarps > 1) add_channel_warps(shared, role, scores);
        if (batch.args.softcap > 0) cap_scores(scores, batch.args.softcap);
        mask_scores(scores, step * kKeys + role.first_key(), shared.present[at][warp()], seen);
        softmax.step(scores, 1, decays);
        scale_rows(sums, decays);
        uint32_t weights[kWarpKeys / 16][4];
        round_weights<T>(scores, weights);
        add_values(ring[at], role, weights, sums);
      }
      sync_sharers();
      loader.fill(ring[at], shared.present[at][warp()]);
      at = at + 1 == stages ? 0 : at + 1;
    }

    Results& results = *reinterpret_cast<Results*>(ring);
    if constexpr (kSharers == 1) device::barrier();
    publish(results, work, role, softmax, sums);
    device::barrier();
    store(shared, results, work, clustered);
  }

  // The one sequence, and then the tokens around it.
  DEVICE Work cluster_work(int round, const Sequence& only) const {
    const int part = device::block() & (cluster - 1), kv_head = device::block() / cluster;
    if (round == 0) return only.work(batch, 0, kv_head, part, cluster, 0);
    const Sequence padding = round == 1
                                 ? Sequence{-1, 0, only.first_token, 0}
                                 : Sequence{1, only.end_token, int32_t(batch.args.tokens), 0};
    return part == 0 ? padding.work(batch, 0, kv_head, 0, 1, 0) : Work{};
  }

  DEVICE void operator()(Shared& shared) const {
    prefetch_table(batch.args);
    await_inputs();
    const bool clustered = kMayCluster && cluster > 1;
    Sequence only{};
    int rounds;
    if (clustered) {
      only = Sequence::read(batch.args, 0).from(Sequence::read(batch.args, -1).end_token);
      rounds = only.end_token - only.first_token < batch.args.tokens ? 3 : 1;
    } else {
      shared.plan.make(batch);
      rounds = (shared.plan.count() + device::blocks() - 1) / unsigned(device::blocks());
    }
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
      if (round > 0) device::barrier();
      Work work;
      if (clustered) {
        work = cluster_work(round, only);
      } else {
        // The longest work comes first, so rounds alternate their direction.
        const int turn = round % 2 ? device::blocks() - 1 - device::block() : device::block();
        shared.plan.find(batch, round * device::blocks() + turn, shared.work);
        work = shared.work;
      }
      if (work.rows > 0) attend(shared, work);
    }
  }
};

// A block that starts anew makes the plan again, but goes to whichever SM is free.
constexpr int kMaxWaves = 16;

// Of one sequence, a cluster for each kv head saves the plan and the second launch. Fewer blocks
// than this would not fill the memory's bandwidth on a long one.
constexpr int kMinClusteredBlocks = 64;

template <class Config>
void launch_mma(const AttentionArgs& args, QueryCounts queries, Context& context) {
  const auto run = [&](auto kernel) {
    using Chosen = decltype(kernel);
    constexpr size_t kReserved = 1024, kHeader = sizeof(typename Chosen::Shared);
    const device::Traits& gpu = device::traits(context);
    const auto ring_bytes = [](int stages) {
      return int(round_up(
          max(stages * sizeof(typename Chosen::Stage), sizeof(typename Chosen::Results)), 16));
    };
    const auto resident = [&](int stages) {
      const size_t fit =
          (gpu.shared_bytes + kReserved) / (kHeader + ring_bytes(stages) + 2 + kReserved);
      return min<int>(fit, min(Chosen::kResidentBlocks, knob("K_RESIDENT", 2)));
    };
    kernel.stages = 2;
    while (kernel.stages < knob("K_STAGES", 3) && resident(kernel.stages + 1) == resident(2))
      ++kernel.stages;
    kernel.ring_bytes = ring_bytes(kernel.stages);
    kernel.row_quads = Divisor(args.cache.values.size / 4);
    const int slots = resident(kernel.stages) * gpu.cores;
    kernel.batch = make_batch(args, queries,
                              {Chosen::kRows, Chosen::kKeys, knob("K_PART", Config::kMinPartKeys),
                               knob("K_SLOTS", slots)},
                              context);
    device::Shape shape{0, Chosen::kThreads, kHeader + kernel.ring_bytes};

    const int64_t rows = args.tokens * kernel.batch.group.value();
    const int cluster =
        knob("K_CLUSTER",
             args.cache.kv_heads * kMaxSm90Cluster <= slots ? kMaxSm90Cluster : kMaxCluster);
    const int64_t blocks = args.cache.kv_heads * cluster;
    const size_t inbox = round_up(rows * kernel.row_quads.value(), cluster) * sizeof(Quad);
    if (Chosen::kMayCluster && gpu.sm90a && !context.batch_invariant && args.sequences == 1 &&
        rows <= Chosen::kRows && kMinClusteredBlocks <= blocks && blocks <= slots &&
        shape.shared_bytes + inbox < gpu.shared_bytes) {
      kernel.cluster = cluster;
      return device::launch(kernel, {blocks, shape.threads, shape.shared_bytes + inbox, cluster},
                            context);
    }
    kernel.cluster = 1;
    kernel.partials = make_partials(kernel.batch, context);
    shape.blocks =
        clamp<int64_t>(likely_tiles(kernel.batch), slots, knob("K_WAVES", kMaxWaves) * slots);
    device::launch(kernel, shape, context);
    launch_merge(kernel.batch, kernel.partials, context);
  };
  if (args.cache.quantised) return run(MmaAttention<F16, true, Config>{});
  with_half_type(args.type,
                 [&](auto element) { run(MmaAttention<decltype(element), false, Config>{}); });
}

}  // namespace llm_kernels
