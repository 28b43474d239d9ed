// Two launches. The first streams the logits through all SMs and summarizes each chunk of 64. In
// the second a block takes a row, finds from its summaries the few chunks that can matter, and
// reads only those again.
#include "portable/sampling/draw.h"
#include "portable/sampling/summarize.h"

namespace llm_kernels {
namespace sampling {
namespace {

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
    Drawn drawn = RowDraw(shared.shortlist, team, chunks, logits, philox, settings, softmax)();
    if (!args.logprobs.data) return write(row, drawn.token.id, 0);

    const Softmax reported{softmax.max, settings.logprob_scale};
    if (settings.logprob_of_all) {
      drawn.mass = chunks.mass(reported, summaries.logprob_sums + row * summaries.chunks);
    }
    write(row, drawn.token.id,
          reported.log_weight(drawn.token.logit) - device::log(float(drawn.mass) / kMassScale));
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
  // Stretches are as short as lets all blocks run at once. The cap only shortens the last wave of a
  // huge batch: on an H200, 256 rows of 151,936 take up to 1.5 us more with a cap of 8.
  constexpr int64_t kMaxSteps = 32;
  const int64_t blocks = int64_t{sm_count(context)} * Chosen::kResidentBlocks;
  const int64_t steps = ceil_div(summaries.chunks, Chosen::kStepChunks);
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

void sample(const SampleArgs& args, Context& context) {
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

  // On an H200, top-p on 32 rows takes 13.5 us if each block has an SM, and otherwise 15.6.
  static_assert(sizeof(Draw::Shared) <= device::kSharedBytes);
  const size_t shared_bytes = sizeof(Draw::Shared) - (kMaxChunks - chunks) * sizeof(uint16_t);
  device::launch_apart(Draw{{}, args, summaries, whole_octets}, args.rows, shared_bytes, context);
}

}  // namespace
}  // namespace sampling

void launch(const SampleArgs& args, Context& context) { sampling::sample(args, context); }

}  // namespace llm_kernels
