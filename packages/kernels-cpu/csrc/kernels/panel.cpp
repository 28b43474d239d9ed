// Few tokens multiply the weights as they are decoded, in registers. For more, the weights are
// decoded once into the L1 cache, and the tokens pass over them in register tiles.
#include "kernels/panel.h"

#include "kernels/formats.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

// The register tile. Its 12 sums, 3 inputs and 1 vector of weights fit 16 registers, and with 6
// tokens they fit 32.
constexpr int kTileRows = 4, kTileTokens = 3 * kRegisters / 16;

// The tokens that a decoder leaves registers for. Decoding anew for each such group pays only for
// plain weights, whose loads then overlap the arithmetic (Zen 5, 4096 by 4096).
constexpr int kDirectTokens = kRegisters / 8;
constexpr int64_t kMaxDirectPlainTokens = 4 * kDirectTokens;

// The rows of a panel that one register tile takes.
struct TileRows {
  const uint8_t* codes[kTileRows];  // past the weight's end, its last row repeats
  int64_t ahead;                    // bytes to the same place in the next panel of rows
  const Groups& groups;
  int first;  // row of the panel

  template <class Format>
  [[gnu::always_inline]] void decode(Format format, int row, int64_t run, Run& to) const {
    decode(format, codes[row] + run * Format::kRunBytes, row, run, to);
  }

  template <class Format>
  [[gnu::always_inline]] void decode(Format format, const uint8_t* from, int row, int64_t run,
                                     Run& to) const {
    const int64_t group = run >> groups.shift;
    format.decode(from, groups.scales[group][first + row], groups.zeros[group][first + row], to);
  }

  // Asks for as many lines as this run of all rows takes up.
  template <class Format>
  [[gnu::always_inline]] void prefetch(int64_t run) const {
    constexpr int kLines = kTileRows * Format::kRunBytes / kCacheLine;
#pragma GCC unroll 8
    for (int i = 0; i < kLines; ++i) {
      const uint64_t line = run * kLines + i;
      __builtin_prefetch(codes[line % kTileRows] + ahead + line / kTileRows * kCacheLine, 0, 2);
    }
  }
};

template <int kTokens, class Body>
[[gnu::always_inline]] inline void for_tile(Body body) {
#pragma GCC unroll 24
  for (int i = 0; i < kTokens * kTileRows; ++i) body(i % kTokens, i / kTokens);
}

template <class Operands, int kTokens>
[[gnu::always_inline]] inline void add_run(const Run& weights, TokenRows inputs, int64_t run,
                                           int row, F32 (&dots)[kTokens][kTileRows]) {
#pragma GCC unroll 32
  for (int i = 0; i < kRunVectors * kTokens; ++i) {
    const int vector = i / kTokens, token = i % kTokens;
    const F32 x = load(inputs[token] + run * kRun + vector * kLanes);
    dots[token][row] = Operands::multiply_add(x, weights[vector], dots[token][row]);
  }
}

template <int kTokens>
[[gnu::always_inline]] inline void add_sums(const F32 (&dots)[kTokens][kTileRows], TokenRows sums) {
  using Quad = float __attribute__((vector_size(kTileRows * sizeof(float))));
  constexpr int kTogether = kLanes / kTileRows;  // tokens whose totals fill a vector
#pragma GCC unroll 6
  for (int first = 0; first < kTokens; first += kTogether) {
    F32 all[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      all[i] = dots[min(first + i / kTileRows, kTokens - 1)][i % kTileRows];
    }
    float totals[kLanes];
    store(totals, sum_each(all));
#pragma GCC unroll 4
    for (int i = 0; i < kTogether; ++i) {
      if (first + i == kTokens) break;
      float* to = sums[first + i];
      store_bits(to, load_bits<Quad>(to) + load_bits<Quad>(totals + i * kTileRows));
    }
  }
}

// This is one of `passes` over the same rows. They share the prefetches evenly, so that memory is
// busy throughout.
template <int kTokens, class Format>
[[gnu::noinline]] void multiply_directly(Format format, const TileRows& rows, int64_t runs,
                                         int pass, int passes, TokenRows inputs, TokenRows sums) {
  F32 dots[kTokens][kTileRows] = {};
  for (int64_t run = 0, due = pass; run < runs; ++run) {
    if (run == due) rows.prefetch<Format>(run), due += passes;
#pragma GCC unroll 4
    for (int row = 0; row < kTileRows; ++row) {
      Run weights;
      rows.decode(format, row, run, weights);
      add_run<typename Format::Operands>(weights, inputs, run, row, dots);
    }
  }
  add_sums(dots, sums);
}

// A code takes only a mask, a conversion and a multiply-add. Each group's sum starts from its zero
// point's share, and is scaled as a whole.
template <int kTokens>
[[gnu::noinline]] void multiply_folded_tile(const TileRows& rows, int64_t runs, TokenRows inputs,
                                            TokenRows group_sums, TokenRows sums) {
  const Groups& groups = rows.groups;
  F32 dots[kTokens][kTileRows] = {};
  for (int64_t group = 0, run = 0; run < runs; ++group) {
    F32 parts[kTokens][kTileRows];
    for_tile<kTokens>([&](int token, int row) {
      const float zero = groups.zeros[group][rows.first + row];
      parts[token][row] = -load(group_sums[token] + run * kRun) * zero;
    });
    const int64_t end = min((group + 1) << groups.shift, runs);
    do {
      rows.prefetch<Int4Codes>(run);
#pragma GCC unroll 4
      for (int row = 0; row < kTileRows; ++row) {
        Run codes;
        Int4Codes::read_in_place(rows.codes[row] + run * Int4Codes::kRunBytes, codes);
        add_run<Singles>(codes, inputs, run, row, parts);
      }
    } while (++run < end);
    for_tile<kTokens>([&](int token, int row) {
      const F32 scale = splat(groups.scales[group][rows.first + row]);
      dots[token][row] = multiply_add(parts[token][row], scale, dots[token][row]);
    });
  }
  add_sums(dots, sums);
}

// Whether a row's last `columns` fall short of a run, and lack the padding that 4-bit codes come
// with.
template <class Format>
bool is_partial(int64_t columns) {
  return Format::kRunBytes >= kRun && columns > 0 && columns < kRun;
}

using Decoded = F32[kPanelDepth / kLanes][kTileRows];

template <class Format>
[[gnu::noinline]] void decode_rows(Format format, const TileRows& rows, int64_t depth,
                                   Decoded& to) {
  for (int64_t run = 0; run * kRun < depth; ++run) {
    rows.prefetch<Format>(run);
    const int64_t left = depth - run * kRun;
    for (int row = 0; row < kTileRows; ++row) {
      const uint8_t* codes = rows.codes[row] + run * Format::kRunBytes;
      alignas(F32) uint8_t padded[Format::kRunBytes];
      if (is_partial<Format>(left)) {
        __builtin_memset(padded, 0, sizeof(padded));
        __builtin_memcpy(padded, codes, left * Format::kRunBytes / kRun);
        codes = padded;
      }
      Run weights;
      rows.decode(format, codes, row, run, weights);
#pragma GCC unroll 8
      for (int i = 0; i < kRunVectors; ++i) to[run * kRunVectors + i][row] = weights[i];
    }
  }
}

template <int kTokens, class Operands>
[[gnu::noinline]] void multiply_tile(const Decoded& weights, int64_t runs, TokenRows inputs,
                                     TokenRows sums) {
  F32 dots[kTokens][kTileRows] = {};
  for (int64_t i = 0; i < runs * kRunVectors; ++i) {
    for_tile<kTokens>([&](int token, int row) {
      const F32 x = load(inputs[token] + i * kLanes);
      dots[token][row] = Operands::multiply_add(x, weights[i][row], dots[token][row]);
    });
  }
  add_sums(dots, sums);
}

template <class Operands>
void multiply_tiles(const Decoded& weights, int64_t runs, int64_t tokens, TokenRows inputs,
                    TokenRows sums) {
  for (int64_t token = 0; token < tokens;) {
    // One token has too few sums to hide their latency, so it does not go last alone.
    const int64_t left = tokens - token;
    const int64_t count = left == kTileTokens + 1 ? kTileTokens - 1 : min(left, kTileTokens);
    with_size<kTileTokens>(count, [&](auto size) {
      multiply_tile<decltype(size)::value, Operands>(weights, runs, inputs.from(token),
                                                     sums.from(token));
    });
    token += count;
  }
}

// Calls body(rows) for each tile of a panel's rows.
template <class Body>
void for_tiles(const Panel& panel, int64_t run_bytes, const Groups& groups, Body body) {
  const Weight& weight = panel.weight;
  const uint8_t* codes = static_cast<const uint8_t*>(weight.codes) +
                         panel.expert * weight.expert_bytes + panel.first_column / kRun * run_bytes;
  for (int first = 0; first < kPanelRows; first += kTileRows) {
    TileRows rows = {{}, kPanelRows * weight.row_bytes, groups, first};
    for (int row = 0; row < kTileRows; ++row) {
      rows.codes[row] =
          codes + min(panel.first_row + first + row, weight.rows - 1) * weight.row_bytes;
    }
    body(rows);
  }
}

template <class Format>
void multiply(Format format, const Panel& panel, const Groups& groups, int64_t tokens,
              TokenRows inputs, TokenRows panel_sums) {
  const int64_t depth = panel.depth(), runs = ceil_div(depth, kRun);
  const bool plain = panel.weight.format == WeightFormat::plain;
  const bool direct = tokens <= (plain ? kMaxDirectPlainTokens : kDirectTokens) &&
                      !is_partial<Format>(depth % kRun);
  for_tiles(panel, Format::kRunBytes, groups, [&](const TileRows& rows) {
    const TokenRows sums = {panel_sums.data + rows.first, panel_sums.stride};
    if (!direct) {
      alignas(kCacheLine) Decoded decoded;
      decode_rows(format, rows, depth, decoded);
      return multiply_tiles<typename Format::Operands>(decoded, runs, tokens, inputs, sums);
    }
    for (int pass = 0, passes = ceil_div(tokens, kDirectTokens); pass < passes; ++pass) {
      const int64_t i = pass * kDirectTokens;
      with_size<kDirectTokens>(tokens - i, [&](auto size) {
        multiply_directly<decltype(size)::value>(format, rows, runs, pass, passes, inputs.from(i),
                                                 sums.from(i));
      });
    }
  });
}

template <class Format>
void decode_to_bf16(Format format, const Panel& panel, const Groups& groups, const Matrix& to) {
  const int64_t depth = panel.depth();
  for_tiles(panel, Format::kRunBytes, groups, [&](const TileRows& rows) {
    alignas(kCacheLine) Decoded decoded;
    decode_rows(format, rows, depth, decoded);
    for (int row = 0; row < kTileRows; ++row) {
      BF16* values = row_of<BF16>(to, rows.first + row);
      for_lanes(depth,
                [&](int64_t i, auto count) { store(values + i, decoded[i / kLanes][row], count); });
    }
  });
}

}  // namespace

void multiply(const Panel& panel, int64_t tokens, TokenRows inputs, TokenRows sums) {
  Groups groups;
  const auto with = [&](auto format) { multiply(format, panel, groups, tokens, inputs, sums); };
  switch (panel.weight.format) {
    case WeightFormat::plain:
      return with_type(panel.type, [&](auto element) { with(Plain<decltype(element)>{}); });
    case WeightFormat::fp8:
    case WeightFormat::fp8_blocks: {
      const Fp8Decoder decoder(panel.weight.fp8);
      read_fp8_groups(panel, decoder.factor, groups);
      return with(Fp8Codes{decoder});
    }
    case WeightFormat::int4:
      read_int4_groups(panel, groups);
      return with(Int4Codes{});
    case WeightFormat::mxfp4:
      read_mxfp4_groups(panel, groups);
      return with(Mxfp4Codes{});
  }
}

void multiply_pairs(const Panel& panel, int64_t tokens, TokenRows inputs, TokenRows sums) {
  Groups groups;
  multiply(Plain<float, Pairs>{}, panel, groups, tokens, inputs, sums);
}

void fold_inputs(const Weight& weight, float* inputs, float* group_sums, int64_t size) {
  const int64_t group_size = min(int64_t{1} << weight.group_shift, kPanelDepth);
  for (int64_t first = 0; first < size; first += group_size) {
    F32 sum = {};
    for (float* run = inputs + first; run < inputs + min(first + group_size, size); run += kRun) {
#pragma GCC unroll 8
      for (int i = 0; i < kRunVectors; ++i) {
        const F32 x = load(run + i * kLanes);
        sum += x;
        store(run + i * kLanes, x * Int4Codes::over_place(i));
      }
    }
    store(group_sums + first, sum);
  }
}

void multiply_folded(const Panel& panel, int64_t tokens, TokenRows inputs, TokenRows panel_sums) {
  Groups groups;
  read_int4_groups(panel, groups);
  const int64_t runs = ceil_div(panel.depth(), kRun);
  for_tiles(panel, Int4Codes::kRunBytes, groups, [&](const TileRows& rows) {
    const TokenRows sums = {panel_sums.data + rows.first, panel_sums.stride};
    for (int64_t i = 0; i < tokens; i += 2) {
      const auto kernel = i + 1 < tokens ? multiply_folded_tile<2> : multiply_folded_tile<1>;
      kernel(rows, runs, inputs.from(i), inputs.from(tokens + i), sums.from(i));
    }
  });
}

void decode_to_bf16(const Panel& panel, const Matrix& to) {
  Groups groups;
  if (panel.weight.format == WeightFormat::int4) {
    read_int4_groups(panel, groups);
    return decode_to_bf16(Int4Codes{}, panel, groups, to);
  }
  read_mxfp4_groups(panel, groups);
  decode_to_bf16(Mxfp4Codes{}, panel, groups, to);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
