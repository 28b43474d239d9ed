// Two launches. The first streams the logits through all SMs and summarizes each chunk of 64. In
// the second a block takes a row, finds from its summaries the few chunks that can matter, and
// reads only those again.
#include <cfloat>

#include "sample_select.h"
#include "sample_summarize.h"

namespace llm_kernels {
namespace sampling {
namespace {

// A token below this has no mass, and no noise makes up for the distance.
constexpr float kMinLogWeight = -29;

// Top-p tests the drawn token, and on failure draws among those ahead of it: scores do not depend
// on the filters, so the first to pass is the winner. After this many, it finds its cut instead.
constexpr int kMaxRejections = 4;

struct Drawn {
  Token token;
  Mass mass;  // of the kept tokens, if a logprob needs it
};

struct Draw : Kernel {
  static constexpr int kThreads = kTeamThreads, kResidentBlocks = 2;
  struct Shared {
    Team::Shared team;
    Shortlist::Shared shortlist;
    Chunks::Shared chunks;
  };

  SampleArgs args;
  Summaries summaries;
  bool whole_octets;

  DEVICE void operator()(Shared& shared) const {
    const int64_t row = device::block();
    Team team(shared.team);
    if (device::thread() == 0) shared.shortlist.found = 0;
    const Logits logits(args, row, args.type, whole_octets);
    const Chunks chunks(shared.chunks, team, summaries, row);
    constexpr Pairing pairing{true};
    pairing.second_awaits_inputs();
    const Philox philox(args, row);
    const Settings settings(args, row);
    pairing.second_awaits_first();

    const Softmax softmax{chunks.max(), settings.scale};
    if (softmax.max == -kInfinity) return write(row, 0, -kInfinity);
    Drawn drawn = settings.method == Method::greedy
                      ? Drawn{{softmax.max, chunks.first_at(softmax.max)}, mass_of(1)}
                      : draw(shared.shortlist, team, chunks, logits, philox, settings, softmax);
    if (!args.logprobs.data) return write(row, drawn.token.id, 0);

    const Softmax reported{softmax.max, settings.logprob_scale};
    if (settings.logprob_of_all) {
      drawn.mass = chunks.mass(reported, summaries.logprob_sums + row * summaries.chunks);
    }
    write(row, drawn.token.id,
          reported.log_weight(drawn.token.logit) - logf(float(drawn.mass) / kMassScale));
  }

  DEVICE Drawn draw(Shortlist::Shared& shared, Team& team, const Chunks& chunks,
                    const Logits& logits, const Philox& philox, const Settings& settings,
                    const Softmax& softmax) const {
    const Method method = settings.method;
    const bool has_top_p = settings.top_p < 1;
    const float min_log_weight =
        settings.min_p > 0 ? logf(device::fmin(settings.min_p, 1)) : -kInfinity;

    // Top-p after top-k weighs the tokens that min-p drops, too.
    constexpr float kRounding = 0.01f;
    const float least = method == Method::top_k && has_top_p ? -kInfinity : min_log_weight;
    float reach = (kRounding - device::fmax(least, kMinLogWeight)) * settings.temperature;
    float bar = kMinNoise;  // which the best token's score reaches
    Mass total = 0;
    if (method == Method::top_k) {
      reach = device::fmin(reach, chunks.top_k_reach(softmax, settings.top_k));
    } else if (method == Method::top_p) {
      reach = device::fmin(reach, chunks.top_p_reach(softmax, settings, total));
    } else if (method == Method::unfiltered) {
      bar += chunks.score_bound(softmax);
    }
    const float floor =
        softmax.max == kInfinity ? kInfinity : device::fmax(softmax.max - reach, -FLT_MAX);
    const Row row{logits, philox, softmax, floor, min_log_weight};

    ChunkList list;
    if (method == Method::unfiltered) {
      list = chunks.list([&](Summary chunk) {
        return chunk.score_bound(softmax) >= bar ? Part::any : Part::none;
      });
      return {ListedChunks{row, list.indices, list.count}.draw(team, 0, bar), 0};
    }
    if (method == Method::top_p) {
      const float least_weight = softmax.weight(floor);
      list = chunks.list([&](Summary chunk) {
        const bool single = chunk.rest_is_below(softmax, least_weight);
        return chunk.max < floor ? Part::none : single ? Part::best_token : Part::any;
      });
    } else {
      list = chunks.list([&](Summary chunk) { return chunk.max < floor ? Part::none : Part::any; });
    }
    Shortlist shortlist{row, shared};
    if (shortlist.gather(chunks, list)) return filter_and_draw(team, shortlist, settings, total);
    return filter_and_draw(team, ListedChunks{row, list.indices, list.count}, settings, total);
  }

  // `total` is the row's mass, for Method::top_p.
  template <class Candidates>
  DEVICE Drawn filter_and_draw(Team& team, const Candidates& candidates, const Settings& settings,
                               Mass total) const {
    const Row& row = candidates.row;
    const bool has_top_p = settings.top_p < 1;
    const bool needs_mass = args.logprobs.data && !settings.logprob_of_all;
    Key cut = 0;
    if (settings.method == Method::top_k) {
      cut = select(team, candidates, uint32_t(settings.top_k), [](Token) { return 1u; });
      if (has_top_p) total = mass_within(team, candidates, cut);
    }
    // Top-p keeps the tokens that have less than this ahead of them, which the best always has.
    const Mass wanted = has_top_p ? max<Mass>(Mass(settings.top_p * float(total)), 1) : 0;
    const auto mass_of_token = [&](Token token) {
      return mass_of(row.softmax.weight(token.logit));
    };
#pragma unroll 1
    for (int tries = needs_mass ? 0 : kMaxRejections;; --tries) {
      if (has_top_p && tries == 0) cut = max(cut, select(team, candidates, wanted, mass_of_token));
      const Token token = candidates.draw(team, cut, kMinNoise);
      const bool sure = !has_top_p || tries == 0;
      if (sure && !needs_mass) return {token, 0};
      // Weighs either what was kept, or what ranks ahead of the token.
      if (!sure) cut = row.key_of(token) + 1;
      const Mass mass = mass_within(team, candidates, cut, sure ? row.min_log_weight : -kInfinity);
      if (sure || mass < wanted) return {token, mass};
    }
  }

  DEVICE void write(int64_t row, int32_t id, float logprob) const {
    if (device::thread() != 0) return;
    if (args.logprobs.data) args.logprobs.data[row * args.logprobs.stride] = logprob;
    if (args.ids.wide) {
      static_cast<int64_t*>(args.ids.data)[row * args.ids.stride] = id;
    } else {
      static_cast<int32_t*>(args.ids.data)[row * args.ids.stride] = id;
    }
  }
};

template <Float kType>
void summarize(const SampleArgs& args, const Summaries& summaries, bool whole_octets,
               Context& context) {
  using Chosen = Summarize<kType>;
  constexpr int kWaves = 1;
  // Stretches are as short as lets all blocks run at once.
  const int64_t blocks = int64_t{sm_count(context)} * Chosen::kResidentBlocks * kWaves;
  const int64_t steps = ceil_div(summaries.chunks, Chosen::kStepChunks);
  constexpr int64_t kMaxSteps = 32;
  const int64_t stretch_steps =
      min(ceil_div(steps, max<int64_t>(blocks / args.rows, 1)), kMaxSteps);
  const int64_t stretches = ceil_div(steps, stretch_steps);
  device::launch(Chosen{{},
                        args,
                        summaries,
                        Divisor(stretches),
                        int32_t(stretch_steps * Chosen::kStepChunks),
                        whole_octets},
                 args.rows * stretches, Chosen::kThreads, context);
}

}  // namespace
}  // namespace sampling

void launch(const SampleArgs& args, Context& context) {
  using namespace sampling;
  const int32_t chunks = int32_t(round_up(ceil_div(args.vocabulary, kChunk), 2));
  const size_t each = sizeof(Summary) + (args.logprobs.data ? sizeof(float) : 0);
  auto* scratch = static_cast<Summary*>(context.scratch(args.rows * chunks * each));
  const Summaries summaries{scratch, reinterpret_cast<float*>(scratch + args.rows * chunks),
                            chunks};
  const bool whole_octets =
      wide_rows(args.type, args.logits) && args.vocabulary % Octet::kTokens == 0;

  const auto first = args.type == Float::bf16  ? summarize<Float::bf16>
                     : args.type == Float::f16 ? summarize<Float::f16>
                                               : summarize<Float::f32>;
  first(args, summaries, whole_octets, context);

  const size_t shared_bytes = sizeof(Draw::Shared) - Chunks::Shared::unused_bytes(chunks);
  device::launch(Draw{{}, args, summaries, whole_octets}, {args.rows, Draw::kThreads, shared_bytes},
                 context);
}

}  // namespace llm_kernels
