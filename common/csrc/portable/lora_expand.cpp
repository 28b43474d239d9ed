#include "portable/lora_rows.h"
#include "portable/lora_slices.h"

namespace llm_kernels {
namespace {

constexpr int kMaxTeamLog = 3;

// A block updates a run of columns in kTokens rows. A team of adjacent threads shares one column's
// rank, a pack each, so that a warp reads the weights as they lie; a team has kColumns columns.
// Adjacent tokens with one adapter share the weights they load.
template <class T, class LowRank, int N, int kTokens, int kColumns>
struct Expand : Kernel {
  static constexpr int kThreads = 128;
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
    const auto token = [&](int t) { return least(first_token + t, int32_t(args.rows.tokens) - 1); };
    const auto owns = [&](int t, int c) {
      return member == 0 && first_token + t == token(t) && column(c) < slice.width;
    };
    pairing.expand_awaits_inputs();

    int32_t adapters[kTokens];
    Pack<T, 1> old[kTokens][kColumns];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        old[t][c] = Pack<T, 1>::load_or_zeros(row_of<T>(slice.full, token(t)) + column(c),
                                              args.accumulate && owns(t, c));
      }
      adapters[t] = adapter_of(args.rows, token(t));
    }

    float sums[kTokens][kColumns] = {};
#pragma unroll 1
    for (int first = member * N; first < slice.rank; first += team * N) {
      Pack<T, N> weights[kColumns];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) {
        if (t == 0 || adapters[t] != adapters[most(t - 1, 0)]) {
#pragma unroll
          for (int c = 0; c < kColumns; ++c) {
            weights[c] =
                Pack<T, N>::load_or_zeros(weight_row<T>(slice, adapters[t], column(c)) + first,
                                          adapters[t] >= 0 && column(c) < slice.width);
          }
        }
        if (t == 0) pairing.expand_awaits_low_rank();
        const auto input =
            Pack<LowRank, N>::load(row_of<LowRank>(slice.low_rank, token(t)) + first);
#pragma unroll
        for (int i = 0; i < N; ++i) {
#pragma unroll
          for (int c = 0; c < kColumns; ++c) {
            sums[t][c] = device::fma(input[i], weights[c][i], sums[t][c]);
          }
        }
      }
    }

#pragma unroll 1
    for (int mask = team / 2; mask > 0; mask /= 2) {
#pragma unroll
      for (int i = 0; i < kTokens * kColumns; ++i) {
        sums[i / kColumns][i % kColumns] += shuffle_xor(sums[i / kColumns][i % kColumns], mask);
      }
    }
#pragma unroll
    for (int i = 0; i < kTokens * kColumns; ++i) {
      const int t = i / kColumns, c = i % kColumns;
      if (adapters[t] >= 0 && owns(t, c)) {
        store_float(row_of<T>(slice.full, token(t)) + column(c), old[t][c][0] + sums[t][c]);
      }
    }
  }
};

template <class T, class LowRank, int N>
void launch_expand(const ExpandArgs& args, Pairing pairing, Context& context) {
  const int team_log = least(ceil_log2(ceil_div(top_rank(args), N)), kMaxTeamLog);
  const auto run = [&](auto tokens, auto columns) {
    using Chosen = Expand<T, LowRank, N, tokens, columns>;
    const int block_columns = (Chosen::kThreads >> team_log) * columns;
    const Pieces pieces(
        args, [&](const LoraSlice& slice) { return ceil_div(slice.width, block_columns); });
    device::launch(Chosen{{}, args, pairing, pieces, Divisor(pieces.total()), team_log},
                   ceil_div(args.rows.tokens, tokens) * pieces.total(), Chosen::kThreads, context);
  };
  const int form = TUNE(eform, args.rows.tokens <= 2 ? 2 : args.rows.tokens <= 64 ? 4 : 0);
  if (form == 1) {
    run(Int<1>{}, Int<1>{});
  } else if (form == 2) {
    run(Int<1>{}, Int<2>{});
  } else if (form == 4) {
    run(Int<1>{}, Int<4>{});
  } else {
    run(Int<4>{}, Int<4>{});
  }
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
