// Two launches. The first streams the logits through all SMs and summarizes each chunk of 64. In
// the second a block takes a row, finds from its summaries the few chunks that can matter, and
// reads only those again.
#include "sample_chunks.h"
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
  static constexpr int kThreads = kMaxThreads, kResidentBlocks = 1;
  struct Shared {
    Team::Shared team;
    Shortlist::Shared shortlist;
    int32_t chunk_count;
    uint16_t chunks[kMaxVocabulary / kChunk];  // last, as only a row's worth is allocated
  };

  SampleArgs args;
  Summaries summaries;
  bool whole_octets;

  DEVICE void operator()(Shared& shared) const {
    const int64_t row = device::block();
    Team team(shared.team);
    if (device::thread() == 0) shared.chunk_count = shared.shortlist.count = 0;
    const Logits logits(args, row, args.type, whole_octets);
    const Chunks chunks(summaries, row, team);
    constexpr Pairing pairing{true};
    pairing.second_awaits_inputs();
    const Philox philox(args, row);
    const Settings settings(args, row);
    pairing.second_awaits_first();

    const Softmax softmax{chunks.max(), settings.scale};
    if (softmax.max == -kInfinity) return write(row, 0, -kInfinity);
    Drawn drawn = settings.method == Method::greedy
                      ? take_best(team, chunks, logits, softmax.max)
                      : draw(shared, team, chunks, logits, philox, settings, softmax);
    if (!args.logprobs.data) return write(row, drawn.token.id, 0);

    const Softmax reported{softmax.max, settings.logprob_scale};
    if (settings.logprob_of_all) {
      const float* sums = summaries.logprob_sums + row * summaries.chunks;
      drawn.mass = chunks.mass(reported, [&](int32_t index, Summary) { return sums[index]; });
    }
    write(row, drawn.token.id,
          reported.log_weight(drawn.token.logit) - logf(float(drawn.mass) / kMassScale));
  }

  static DEVICE Drawn take_best(Team& team, const Chunks& chunks, const Logits& logits, float max) {
    const int32_t id = chunks.first_with(max) * kChunk + device::thread();
    const bool found = device::thread() < kChunk && id < logits.vocabulary && logits[id] == max;
    return {{max, int32_t(~team.max(found ? ~uint32_t(id) : 0))}, mass_of(1)};
  }

  DEVICE Drawn draw(Shared& shared, Team& team, const Chunks& chunks, const Logits& logits,
                    const Philox& philox, const Settings& settings, const Softmax& softmax) const {
    const Method method = settings.method;
    const bool has_top_p = settings.top_p < 1;
    const float min_log_weight =
        settings.min_p > 0 ? logf(device::fmin(settings.min_p, 1)) : -kInfinity;

    // Top-p after top-k weighs the tokens that min-p drops, too.
    constexpr float kRounding = 0.01f;
    const float least = method == Method::top_k && has_top_p ? -kInfinity : min_log_weight;
    float reach = (kRounding - device::fmax(least, kMinLogWeight)) / softmax.scale;
    float bar = kMinNoise;  // which the best token's score reaches
    Mass total = 0;
    if (method == Method::top_k) {
      reach = device::fmin(reach, chunks.top_k_reach(softmax, settings.top_k));
    } else if (method == Method::top_p) {
      total = chunks.mass(softmax, [](int32_t, Summary chunk) { return chunk.measure; });
      reach = device::fmin(reach, chunks.top_p_reach(softmax, settings.top_p, total));
    } else if (method == Method::unfiltered) {
      bar += chunks.score_bound(softmax);
    }
    const float floor =
        softmax.max == kInfinity ? kInfinity : device::fmax(softmax.max - reach, -FLT_MAX);
    chunks.list(shared.chunks, shared.chunk_count, [&](Summary chunk) {
      return method == Method::unfiltered ? Chunks::score_bound(softmax, chunk) >= bar
                                          : chunk.max >= floor;
    });
    device::barrier();

    const Row row{logits, philox, softmax, floor, min_log_weight};
    const ListedChunks listed{row, shared.chunks, shared.chunk_count};
    if (method == Method::unfiltered) return {listed.draw(team, 0, bar), 0};
    Shortlist shortlist{row, shared.shortlist};
    return shortlist.gather(listed) ? filter_and_draw(team, shortlist, settings, total)
                                    : filter_and_draw(team, listed, settings, total);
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
  const int32_t chunks = int32_t(ceil_div(args.vocabulary, kChunk));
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

  // An SM's registers hold one full block, or two of half the size.
  const bool full = args.rows <= sm_count(context) && chunks > kBins;
  const size_t unused = (kMaxVocabulary / kChunk - chunks) * sizeof(uint16_t);
  device::launch(Draw{{}, args, summaries, whole_octets},
                 {args.rows, full ? kMaxThreads : kBins, sizeof(Draw::Shared) - unused}, context);
}

}  // namespace llm_kernels
