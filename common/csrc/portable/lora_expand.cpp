#include "portable/lora_rows.h"
#include "portable/lora_slices.h"

namespace llm_kernels {
namespace {

constexpr int kDecodeTokens = 64;  // more are likely to come in runs that share an adapter

// A block updates a run of columns in kTokens rows. A team of adjacent threads shares one column's
// rank, a pack each, so that a warp reads the weights as they lie; a team has kColumns columns.
// Adjacent tokens with one adapter share the weights they load.
template <class T, class LowRank, int N, class Config>
struct Expand : Kernel {
  static constexpr int kThreads = 256, kTokens = Config::kTokens, kColumns = Config::kColumns;
  // Packs in flight. Single elements take as few round trips to memory as 16 bytes do.
  static constexpr int kDepth = N == 1 && kTokens == 1 ? 8 : 1;
  static constexpr int kMaxTeamLog = kDepth > 1 ? 5 : 3;
  ExpandArgs args;
  Pairing pairing;
  Pieces pieces;
  Divisor piece_count;
  int team_log;

  DEVICE void operator()(Shared&) const {
    const auto [token_group, number] = piece_count.divide(device::block());
    const auto piece = pieces.find(args, number);
    const LoraSlice& slice = piece.slice;
    const int team = 1 << team_log, teams = kThreads >> team_log;
    const int member = device::thread() & (team - 1);
    const int64_t first_column =
        int64_t{piece.index} * teams * kColumns + (device::thread() >> team_log);
    const int32_t first_token = token_group * kTokens;
    const auto column = [&](int c) { return first_column + c * teams; };
    const auto token = [&](int t) { return min(first_token + t, int32_t(args.rows.tokens) - 1); };
    const auto owns = [&](int t, int c) {
      return member == 0 && first_token + t == token(t) && column(c) < slice.width;
    };

    const T* weights[kColumns];
    const LowRank* inputs[kTokens];
    T* outputs[kTokens];
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      weights[c] = weight_row<T>(slice, 0, min(column(c), slice.width - 1)) + member * N;
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      inputs[t] = row_of<LowRank>(slice.low_rank, token(t)) + member * N;
      outputs[t] = row_of<T>(slice.full, token(t)) + first_column;
    }
    const AdapterQuery query(args.rows, token(0));
    pairing.second_awaits_inputs(query.own.words, weights[0], weights[kColumns - 1], inputs[0],
                                 outputs[0]);

    Pack<T, 1> old[kTokens][kColumns];
#pragma unroll
    for (int i = 0; i < kTokens * kColumns; ++i) {
      const int t = i / kColumns, c = i % kColumns;
      old[t][c] = Pack<T, 1>::load_or_zeros(outputs[t] + c * teams, args.accumulate && owns(t, c));
    }
    int32_t adapters[kTokens] = {query.answer(args.rows)};
#pragma unroll
    for (int t = 1; t < kTokens; ++t)
      adapters[t] = AdapterQuery(args.rows, token(t)).answer(args.rows);
    if (kTokens == 1 && adapters[0] < 0) return pairing.second_awaits_first();

    float sums[kTokens][kColumns] = {};
#pragma unroll 1
    for (int first = 0; first < slice.rank - member * N; first += kDepth * team * N) {
      const auto rank = [&](int d) { return first + d * team * N; };
      const auto present = [&](int d) { return d == 0 || rank(d) < slice.rank - member * N; };
      Pack<T, N> w[kColumns][kDepth];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t == 0 || adapters[t] != adapters[max(t - 1, 0)]) {
#pragma unroll
          for (int i = 0; i < kColumns * kDepth; ++i) {
            const int c = i / kDepth, d = i % kDepth;
            w[c][d] = Pack<T, N>::load_or_zeros(
                weights[c] + (adapters[t] * slice.adapter_stride + rank(d)),
                present(d) && (kTokens == 1 || adapters[t] >= 0));
          }
        }
        if (t == 0) pairing.second_awaits_first();
        Pack<LowRank, N> x[kDepth];
#pragma unroll
        for (int d = 0; d < kDepth; ++d) {
          x[d] = Pack<LowRank, N>::load_or_zeros(inputs[t] + rank(d), present(d));
        }
#pragma unroll
        for (int i = 0; i < kDepth * N; ++i) {
#pragma unroll
          for (int c = 0; c < kColumns; ++c) {
            sums[t][c] = device::fma(x[i / N][i % N], w[c][i / N][i % N], sums[t][c]);
          }
        }
        device::settle(sums[t]);
      }
    }

#pragma unroll
    for (int mask = 1; mask < 1 << kMaxTeamLog; mask *= 2) {
      if (mask >= team) break;
#pragma unroll
      for (int i = 0; i < kTokens * kColumns; ++i) {
        float& sum = sums[i / kColumns][i % kColumns];
        sum += shuffle_xor(sum, mask);
      }
    }
#pragma unroll
    for (int i = 0; i < kTokens * kColumns; ++i) {
      const int t = i / kColumns, c = i % kColumns;
      if (adapters[t] >= 0 && owns(t, c))
        store_float(outputs[t] + c * teams, old[t][c][0] + sums[t][c]);
    }
  }
};

struct DecodeExpand {
  static constexpr int kTokens = 1, kColumns = 2;
};
struct PrefillExpand {
  static constexpr int kTokens = 4, kColumns = 4;
};

template <class T, class LowRank, int N>
void launch_expand(const ExpandArgs& args, Pairing pairing, Context& context) {
  const auto run = [&](auto config) {
    using Chosen = Expand<T, LowRank, N, decltype(config)>;
    const int64_t team = ceil_div(top_rank(args), N * Chosen::kDepth);
    const int team_log =
        min(ceil_log2(min<int64_t>(team, device::traits(context).warp)), int{Chosen::kMaxTeamLog});
    const int block_columns = (Chosen::kThreads >> team_log) * Chosen::kColumns;
    const Pieces pieces(
        args, [&](const LoraSlice& slice) { return ceil_div(slice.width, block_columns); });
    device::launch(Chosen{{}, args, pairing, pieces, Divisor(pieces.total()), team_log},
                   ceil_div(args.rows.tokens, Chosen::kTokens) * pieces.total(), Chosen::kThreads,
                   context);
  };
  // Two columns a team are within 6% of one or four, up to the sizes that tiles take over. Both
  // add whole packs in the same order, but not single elements.
  const bool pinned = context.batch_invariant && N == 1;
  args.rows.tokens <= kDecodeTokens || pinned ? run(DecodeExpand{}) : run(PrefillExpand{});
}

}  // namespace

void launch_portable(const ExpandArgs& args, Pairing pairing, Context& context) {
  with_pack(args.type, wide_operands(args), [&](auto element, auto count) {
    using T = decltype(element);
    if (args.low_rank_type == Float::f32) {
      launch_expand<T, float, decltype(count)::value>(args, pairing, context);
    } else {
      launch_expand<T, T, decltype(count)::value>(args, pairing, context);
    }
  });
}

}  // namespace llm_kernels
