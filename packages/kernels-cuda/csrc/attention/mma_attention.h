// Attention on mma.sync: every decode, and prefills where there is no wgmma.
#pragma once

#include "attention/kernels.h"
#include "attention/mma_warp.h"
#include "attention/rows.h"
#include "ptx/mbarrier.h"

namespace llm_kernels::attention {

// A block takes one work at a time. Its teams of warps divide each step's keys. A team streams its
// own through a ring of two stages, and meets the others only to merge their sums at the end.
//
// A decode's block first takes the work of its fixed place. The parts of that tile are the blocks
// of a cluster, which merge them in their shared memory. The block loads its first steps before it
// surveys the lengths, and drops them if the sequence turns out to be planned.
template <class T, bool kFp8, class Config>
struct MmaAttention : Kernel {
  using Warp = MmaWarp<T, kFp8, Config>;
  using Role = typename Warp::Role;
  using Stage = typename Warp::Stage;
  static constexpr int kTeamWarps = Config::kRowWarps * Config::kChannelWarps;
  static constexpr int kRows = 16 * Config::kRowWarps, kKeys = Warp::kKeys, kStages = 2;
  static constexpr int kWords = ceil_div(kKeys, 32);         // with a bit for each of a team's keys
  static constexpr int kThreads = 256, kResidentBlocks = 1;  // or two of half the size
  static constexpr bool kDecode = kRows == kDecodeRows;

  struct Results {
    Pack<float, 4> sums[kRows][Config::kValueSize / 4 + 2];  // padded, for the banks
    Pack<float, 2> masses[kRows];
  };

  struct SoloTeam {
    union {
      Stage ring[kStages];
      Results results;
    };
  };
  struct SlicedTeam : SoloTeam {
    Pack<float, 4> scores[kTeamWarps][kKeys / 8][device::kWarp];
  };
  using Team = std::conditional_t<(Config::kChannelWarps > 1), SlicedTeam, SoloTeam>;

  struct alignas(Team) Shared {  // the teams follow
    Survey::Shared survey;

    DEVICE Team& team(int index) { return reinterpret_cast<Team*>(this + 1)[index]; }
  };

  int cluster_log, teams;
  Divisor row_quads;
  Partials partials;
  Batch batch;

  // What a warp knows of the keys in a stage.
  struct Contents {
    uint32_t present[kWords];
    bool masked;  // whether a row may not see one
  };

  // A warp's place in its block. Each lane looks up one of the team's keys, kStages steps ahead of
  // the copy, and the team's warps divide the copying.
  struct Member {
    const Batch& batch;
    int team_index;
    Role role;
    Team& team;
    IndexEntry pages;
    int key_stride;
    PagedKey keys[kStages][kWords];
    Contents contents[kStages];

    DEVICE void sync() const {
      if constexpr (kTeamWarps == 1) return device::sync_warp();
      named_barrier_sync(kSurveyBarrier + 1 + team_index, kTeamWarps * device::kWarp);
    }

    DEVICE int first_key(int step) const { return (step << batch.step_log) + team_index * kKeys; }

    DEVICE void look_up(int sequence, int first_step, int parts) {
      pages = entry(batch.args.block_table, sequence, 0);
      key_stride = parts << batch.step_log;
      const int first = first_key(first_step) + lane() % kKeys;
#pragma unroll
      for (int i = 0; i < kStages * kWords; ++i) {
        keys[i / kWords][i % kWords] =
            PagedKey(batch, pages, first + i / kWords * key_stride + i % kWords * 32);
      }
    }

    DEVICE void fill(int stage, const Work& work, int step) {
#pragma unroll
      for (int i = 0; i + 1 < kStages; ++i) contents[i] = contents[i + 1];
      if (first_key(step) < work.any.end) {
        constexpr int kCount = kKeys / kTeamWarps;
        const int first = role.member * kCount;
        const PagedKey key = first < 32 ? keys[0][0] : keys[0][kWords - 1];
        const RowCopy<kCount> rows(key.offset(batch.keys, key.is_in(batch, work.any)), first % 32);
        const KvCache& cache = batch.args.cache;
        rows.start(team.ring[stage].keys, first, batch.keys,
                   head_of<Warp::kItem>(cache.keys, work.kv_head));
        if constexpr (!Warp::kLatent) {
          rows.start(team.ring[stage].values, first, batch.values,
                     head_of<Warp::kItem>(cache.values, work.kv_head));
        }
        Contents& own = contents[kStages - 1];
        own.masked = false;
#pragma unroll
        for (int w = 0; w < kWords; ++w) {
          own.present[w] = device::ballot(keys[0][w].is_in(batch, work.any));
          own.masked |= device::ballot(!keys[0][w].is_in(batch, work.all));
#pragma unroll
          for (int i = 0; i + 1 < kStages; ++i) keys[i][w] = keys[i + 1][w];
          keys[kStages - 1][w] = PagedKey(batch, pages, keys[kStages - 1][w].key + key_stride);
        }
      }
      cp_async_commit();
    }

    DEVICE void add_channel_warps(float (&scores)[kKeys / 2]) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        team.scores[role.member][n][lane()] = Pack<float, 4>::round(Warp::octet(scores, n));
      }
      sync();
#pragma unroll
      for (int w = 0; w < kTeamWarps; ++w) {
#pragma unroll
        for (int n = 0; n < kKeys / 8; ++n) {
          const Pack<float, 4> part = team.scores[w][n][lane()];
#pragma unroll
          for (int i = 0; i < 4; ++i) scores[4 * n + i] = w ? scores[4 * n + i] + part[i] : part[i];
        }
      }
    }

    // Follows the first fills, and leaves the team's results.
    DEVICE void attend(const Work& work, const typename Warp::Queries& queries) {
      OnlineSoftmax softmax;
      float sums[Warp::kWarpValueSize / 2] = {};
#pragma unroll 1
      for (int step = work.first_step, at = 0; first_key(step) < work.any.end; step += work.parts) {
        cp_async_wait<kStages - 1>();
        sync();
        if (kDecode || role.first_row() < work.rows) {
          float scores[kKeys / 2] = {}, decays[2];
          Warp::score(team.ring[at], role, queries, scores);
          scale_rows(scores, queries.factors);
          if constexpr (Config::kChannelWarps > 1) add_channel_warps(scores);
          if (batch.args.softcap > 0) cap_scores(scores, batch.args.softcap);
          if (contents[0].masked) {
            mask_scores(scores, first_key(step), contents[0].present,
                        {work.seen_by(batch, role.row(0)), work.seen_by(batch, role.row(1))});
          }
          softmax.step(scores, 1, decays);
          if (step > work.first_step && device::ballot(decays[0] != 1 || decays[1] != 1)) {
            scale_rows(sums, decays);
          }
          uint32_t weights[kKeys / 16][4];
          round_weights<T>(scores, weights);
          Warp::add_values(team.ring[at], role, weights, sums);
        }
        sync();
        fill(at, work, step + kStages * work.parts);
        at = at + 1 == kStages ? 0 : at + 1;
      }
      const float totals[] = {softmax.total(0), softmax.total(1)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = role.row(half);
        if (row >= work.rows) break;
        if (role.channels() == 0 && fragment_part() == 0) {
          team.results.masses[row] = Pack<float, 2>::round({softmax.peaks[half], totals[half]});
        }
        Warp::store_sums(reinterpret_cast<float*>(team.results.sums[row]), role, sums, half);
      }
    }
  };

  // Merges the results of the teams, and with `clustered` those of the cluster's blocks.
  DEVICE void store(Shared& shared, const Work& work, bool clustered, float value_scale) const {
    // A block's result replaces its first team's, but its masses go into the padding: others still
    // read those of the team.
    Results& merged = shared.team(0).results;
    const auto merged_mass = [&](int row) { return &merged.sums[row][Config::kValueSize / 4]; };
    const int quads = work.rows * int(row_quads.value());
    // racecheck misses a barrier at which a team waits while another team passes its own.
    if constexpr (Config::kChannelWarps > 1) device::barrier();
    device::barrier();
#pragma unroll 1
    for (int own = device::thread(); own < quads; own += device::threads()) {
      const auto [row, column] = row_quads.divide(own);
      const Quad quad =
          add_parts<4 / kTeamWarps>(0, 1, teams, [&, row = row, column = column](int team) {
            const Results& results = shared.team(team).results;
            const Pack<float, 2> mass = results.masses[row];
            return Quad{results.sums[row][column], {mass[0], mass[1]}};
          });
      if (clustered) {
        merged.sums[row][column] = quad.sums;
        if (column == 0)
          *merged_mass(row) = Pack<float, 4>::round({quad.mass.peak, quad.mass.total});
      } else if (work.parts > 1) {
        quad.sums.store(partials.sums_of(batch, work.slot, row) + 4 * column);
        if (column == 0) partials.mass_of(batch, work.slot, row) = quad.mass;
      } else {
        store_quad(batch, work.row(batch, row), 4 * column, quad, value_scale);
      }
    }
    if (!clustered) return;

    share_with_cluster();
    const int first = ((warp() << cluster_log) + work.part) * device::kWarp + lane();
#pragma unroll 1
    for (int own = first; own < quads; own += device::threads() << cluster_log) {
      const auto [row, column] = row_quads.divide(own);
      const auto load = [&, row = row, column = column](int block) {
        Pack<float, 4> sums;
        Pack<float, 2> mass;
        load_remote(sums.words, &merged.sums[row][column], block);
        load_remote(mass.words, merged_mass(row), block);
        return Quad{sums, {mass[0], mass[1]}};
      };
      const Quad quad = work.parts == 2 ? add_parts<2>(0, 1, 2, load)
                                        : add_parts<kMaxCluster>(0, 1, work.parts, load);
      store_quad(batch, work.row(batch, row), 4 * column, quad, value_scale);
    }
    sync_cluster();
  }

  DEVICE void operator()(Shared& shared) const {
    const int cluster = 1 << cluster_log, part = device::block() & (cluster - 1);
    const auto [index, kv_head] = batch.kv_heads.divide(device::block() >> cluster_log);
    const bool fixed = kDecode && index < int32_t(batch.args.sequences);
    const unsigned own_warp =
        device::shuffle(warp(), 0);  // which the compiler then knows is uniform
    Member member{batch,
                  int(own_warp / kTeamWarps),
                  {int(own_warp % kTeamWarps)},
                  shared.team(own_warp / kTeamWarps)};
    if (!fixed) prefetch_table(batch);
    await_inputs();

    // With no window, the first steps do not depend on the length.
    const bool windowed = batch.args.window < INT32_MAX;
    if (fixed && !windowed) member.look_up(index, part, cluster);
    Sequence sequence;
    if (fixed && !Survey::are_few(batch)) sequence = Sequence::read(batch.args, index);
    const Sequence surveyed = Survey::read_first(batch);
    Work work{};
    if (fixed) {
      if (Survey::are_few(batch)) sequence = surveyed.of_lane(index);
      work = sequence.work(batch, index, 0, kv_head, part, cluster, 0);
      if (windowed) member.look_up(index, work.first_step, cluster);
    }

    Survey survey;
    Plan<false> plan;
#pragma unroll 1
    for (int round = -1;; ++round) {
      typename Warp::Queries queries;
      float value_scale;
      if (work.rows > 0) {
#pragma unroll
        for (int at = 0; at < kStages; ++at)
          member.fill(at, work, work.first_step + at * work.parts);
        queries.load(batch, work, member.role);
        value_scale = cache_scale(batch.args.cache.values, work.kv_head);
      }
      if (round < 0) {
        survey = take_survey(batch, surveyed, shared.survey, device::threads());
        if (survey.plans_any() && fixed && survey.plans(batch, sequence)) work.rows = 0;
      }
      if (work.rows > 0) {
        if (kFp8 && batch.args.type == Float::bf16) queries.convert_from_bf16();
        member.attend(work, queries);
        store(shared, work, kDecode && round < 0 && cluster > 1, value_scale);
      }
      if (!survey.plans_any()) break;

      // The longest work comes first, so rounds alternate their direction.
      const int turn = round % 2 ? device::block() : device::blocks() - 1 - device::block();
      work = plan.find(batch, survey, (round + 1) * device::blocks() + turn);
      if (work.rows == 0) break;
      member.look_up(work.sequence, work.first_step, work.parts);
      cp_async_wait<0>();
      device::barrier();
    }
    cp_async_wait<0>();
    store_padding(batch, survey, warps());
  }
};

}  // namespace llm_kernels::attention
