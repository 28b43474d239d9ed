#include "kernels/layer_input.h"

#include "kernels/fp8.h"
#include "simd/fp8_decoder.h"
#include "simd/operands.h"
#include "threads.h"

namespace llm_kernels::cpu::LLM_KERNELS_ISA {
namespace {

void widen_codes(float* to, const LinearArgs& layer, int64_t token, int64_t first, int64_t size) {
  const Fp8Decoder decoder(layer.weight.fp8);
  const InputScales& scales = layer.input_scales;
  const int64_t stride = layer.weight.format == WeightFormat::fp8_blocks ? scales.group_stride : 0;
  const uint8_t* codes = row_of<uint8_t>(layer.input, token) + first;
  for (int64_t i = 0; i < size; i += kFp8Block) {
    const float scale =
        scales.data[token * scales.token_stride + (first + i) / kFp8Block * stride] *
        decoder.factor;
    for_lanes(min(kFp8Block, size - i), [&](int64_t j, auto count) {
      store(to + i + j, decoder.load_one(codes + i + j, count) * scale);
    });
  }
}

void widen_in_order(float* to, const LinearArgs& layer, int64_t token, const int32_t* order,
                    int64_t size) {
  with_type(layer.type, [&](auto element) {
    using T = decltype(element);
    const T* input = row_of<T>(layer.input, token);
    const int64_t columns = layer.weight.columns;
    T gathered[kTileColumns];
    for (int64_t first = 0; first < size; first += kTileColumns) {
      const int64_t count = min(kTileColumns, size - first);
      for (int64_t i = 0; i < count; ++i) {
        gathered[i] = in_range(order[first + i], columns) ? input[order[first + i]] : T{};
      }
      widen(to + first, {gathered, 0}, layer.type, 0, 0, count);
    }
  });
}

void pad_to_run(float* row, int64_t size) {
  for (int64_t i = size; i < round_up(size, kRun); ++i) row[i] = 0;
}

}  // namespace

void quantise_input(LinearArgs& layer, Context& context) {
  const int64_t columns = layer.weight.columns;
  const bool blocks = layer.weight.format == WeightFormat::fp8_blocks;
  const int64_t size = blocks ? kFp8Block : columns, groups = ceil_div(columns, size);
  const Fp8Tensors tensors = {scratch_matrix(layer.tokens, columns, 1, context),
                              layer.input,
                              layer.tokens,
                              columns,
                              layer.type,
                              layer.weight.fp8};
  layer.input = tensors.out;
  layer.quantised = true;
  if (const InputScales& given = layer.input_scales; given.data) {
    return launch(
        Fp8BlocksArgs{{tensors, given.data, given.token_stride, given.group_stride, 1, size}},
        context);
  }
  auto* scales = static_cast<float*>(context.scratch(layer.tokens * groups * sizeof(float)));
  layer.input_scales = {scales, groups, 1};
  if (!blocks) return launch(Fp8PerTokenArgs{tensors, {scales, 1}, nullptr}, context);
  const Fp8PerGroupArgs args = {tensors, scales, groups, 1, size, kGroupEps, false};
  parallel_tiles(layer.tokens, groups, size,
                 [&](const Tile& tile) { quantise_groups(args, tile); });
}

void widen_input(float* to, const LinearArgs& layer, int64_t expert, int64_t token, int64_t first,
                 int64_t size) {
  const Weight& weight = layer.weight;
  if (layer.quantised) {
    widen_codes(to, layer, token, first, size);
  } else if (weight.order) {
    const int32_t* order = weight.order + expert * weight.order_expert_stride;
    widen_in_order(to, layer, token, order + first, size);
  } else {
    widen(to, layer.input, layer.type, token, first, size);
  }
  pad_to_run(to, size);
}

bool multiplies_pairs(const LinearArgs& layer) {
  return layer.weight.format == WeightFormat::plain &&
         takes_pairs(layer.type, layer.weight.columns);
}

void copy_pairs(float* to, const LinearArgs& layer, int64_t token, int64_t first, int64_t size) {
  read_operands<Pairs>(to, row_of<BF16>(layer.input, token) + 2 * first, size);
  pad_to_run(to, size);
}

}  // namespace llm_kernels::cpu::LLM_KERNELS_ISA
