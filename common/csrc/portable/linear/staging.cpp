#include "portable/linear/staging.h"
#include "portable/indexing.h"
#include "portable/linear/epilogue.h"

namespace llm_kernels {
namespace {

constexpr int kCopyThreads = 256, kCopyDepth = 4;

// Copies rows of any alignment. A block takes kCopyThreads * kCopyDepth columns of one row.
template <class Element>
struct CopyRows : Kernel {
  static constexpr int kThreads = kCopyThreads;
  Matrix to, from;
  int columns;
  Divisor row_blocks;

  DEVICE void operator()(Shared&) const {
    const auto [row, part] = row_blocks.divide(device::block());
    await_inputs();
    for (int i = 0; i < kCopyDepth; ++i) {
      const int column = (part * kCopyDepth + i) * kThreads + device::thread();
      if (column < columns) row_of<Element>(to, row)[column] = row_of<Element>(from, row)[column];
    }
  }
};

// Writes each place's 16-bit input in its expert's order. A thread gathers eight columns.
struct Permute : Kernel {
  static constexpr int kThreads = 128;
  Product product;
  Matrix to;
  Divisor row_blocks, tile_tokens;

  DEVICE void operator()(Shared&) const {
    const Weight& weight = product.weight;
    const auto [slot, part] = row_blocks.divide(device::block());
    const auto [tile, in_tile] = tile_tokens.divide(slot);
    const int first = (part * kThreads + device::thread()) * 8;
    await_inputs();
    const Places place = places_of(product, tile, in_tile, 1);
    if (place.count <= 0 || first >= weight.columns) return;
    const int32_t* order = weight.order + place.expert * weight.order_expert_stride + first;
    const F16* from = row_of<F16>(product.input, row_at(product.groups.input_rows, place.first));
    Pack<F16, 8>::join([&](int i) {
      return Pack<F16, 1>::load_or_zeros(from + order[i], in_range(order[i], weight.columns));
    }).store(row_of<F16>(to, place.first) + first);
  }
};

bool on_16_bytes(const Matrix& matrix, int element) {
  return aligned(16, element, matrix.data, matrix.stride);
}

template <class Element>
void copy_rows(Matrix to, Matrix from, int64_t rows, int64_t columns, Context& context) {
  const int64_t row_blocks = ceil_div(columns, kCopyThreads * kCopyDepth);
  device::launch(CopyRows<Element>{{}, to, from, int(columns), Divisor(row_blocks)},
                 rows * row_blocks, kCopyThreads, context);
}

// Moves `matrix` to scratch memory unless its rows start on 16 bytes, and says whether it did.
template <class Element>
bool align(Matrix& matrix, int64_t rows, int64_t columns, Context& context) {
  if (!matrix.data || on_16_bytes(matrix, sizeof(Element))) return false;
  const Matrix from = matrix;
  matrix = scratch_rows(rows, columns, sizeof(Element), context);
  copy_rows<Element>(matrix, from, rows, columns, context);
  return true;
}

void quantise_blocks(const Fp8Tensors& tensors, const InputScales& to, Context& context) {
  const auto run = [&](int64_t first, int64_t columns, int64_t group_size) {
    if (columns == 0) return;
    Fp8Tensors part = tensors;
    part.out.data = static_cast<char*>(part.out.data) + first;
    part.input.data = static_cast<char*>(part.input.data) + first * size_of(part.type);
    part.columns = columns;
    launch(Fp8PerGroupArgs{part, const_cast<float*>(to.data) + first / kFp8Block * to.group_stride,
                           to.token_stride, to.group_stride, group_size, kGroupEps},
           context);
  };
  const int64_t rest = tensors.columns % kFp8Block, whole = tensors.columns - rest;
  run(0, whole, kFp8Block);
  run(whole, rest, rest);
}

void quantise(Product& product, int64_t tokens, Context& context) {
  const Weight& weight = product.weight;
  const bool blocks = weight.format == WeightFormat::fp8_blocks;
  const Matrix codes = scratch_rows(tokens, weight.columns, 1, context);
  const Fp8Tensors tensors{codes, product.input, tokens, weight.columns, product.type, weight.fp8};
  product.input = codes;
  if (const InputScales& given = product.input_scales; given.data) {
    return launch(Fp8StaticArgs{tensors, given.data, given.token_stride, given.group_stride,
                                given.token_stride ? 1 : tokens,
                                blocks && given.group_stride ? kFp8Block : weight.columns},
                  context);
  }
  const int64_t groups = blocks ? ceil_div(weight.columns, kFp8Block) : 1;
  const int64_t padded = round_up(tokens, 4);
  auto* scales = static_cast<float*>(context.scratch(padded * groups * sizeof(float)));
  // A tile reads one group's scales at a time, of neighbouring tokens unless it gathers.
  product.input_scales = product.groups.input_rows ? InputScales{scales, groups, blocks}
                                                   : InputScales{scales, 1, blocks * padded};
  if (blocks) return quantise_blocks(tensors, product.input_scales, context);
  launch(Fp8PerTokenArgs{tensors, {scales, 1}, nullptr}, context);
}

void permute(Product& product, Context& context) {
  const Groups& groups = product.groups;
  const Matrix to = scratch_rows(product.tokens, product.weight.columns, 2, context);
  const int64_t row_blocks = ceil_div(product.weight.columns, Permute::kThreads * 8);
  const int64_t tile_tokens = groups.tiles ? groups.tile_tokens : 1;
  const int64_t tiles = groups.tiles ? groups.max_tiles : product.tokens;
  device::launch(Permute{{}, product, to, Divisor(row_blocks), Divisor(tile_tokens)},
                 tiles * tile_tokens * row_blocks, Permute::kThreads, context);
  product.input = to;
  product.groups.input_rows = nullptr;
  product.weight.order = nullptr;
}

}  // namespace

bool fits_tiles(const Weight& weight, Gate gate, Float type) {
  const auto scales_on = [&](int bytes, int element) {
    return aligned(bytes, element, weight.scales, weight.scale_expert_stride,
                   weight.scale_group_stride);
  };
  if (type == Float::f32 || weight.columns == 0 || width_of(weight, gate) % 8 != 0 ||
      !aligned(16, 1, weight.codes, weight.expert_bytes, weight.row_bytes)) {
    return false;
  }
  if (weight.format == WeightFormat::int4) {
    return weight.scales_type != Float::f32 && scales_on(16, 2);
  }
  return weight.format != WeightFormat::mxfp4 || scales_on(8, 1);
}

Product with_input_quantised(const AnyProduct& any, Context& context) {
  Product product = any;
  if (any.weight.is_fp8() && !any.quantised && any.weight.columns > 0) {
    quantise(product, any.input_tokens, context);
    product.paired = product.groups.settled = true;
  }
  return product;
}

void launch(const AnyProduct& any, const TiledKernels& kernels, Context& context) {
  Product product = with_input_quantised(any, context);
  const Weight& weight = product.weight;

  // With groups, only the device knows which rows of the result are written.
  const bool out_aligned = on_16_bytes(product.out, 2);
  if (!kernels.suit(weight, product.gate, product.type, context) ||
      (product.groups.tiles && !out_aligned)) {
    return launch_product_simple(product, context);
  }

  bool staged = align<uint16_t>(product.bias, weight.experts, weight.rows, context);
  if (weight.order) {
    permute(product, context);
    staged = true;
  } else {
    const auto align_input = weight.is_fp8() ? align<uint8_t> : align<uint16_t>;
    staged |= align_input(product.input, any.input_tokens, weight.columns, context);
  }
  product.paired |= staged;
  product.groups.settled |= staged;
  const int64_t width = width_of(weight, product.gate);
  if (!out_aligned) product.out = scratch_rows(product.tokens, width, 2, context);
  kernels.launch(product, context);
  if (!out_aligned) copy_rows<uint16_t>(any.out, product.out, product.tokens, width, context);
}

}  // namespace llm_kernels
