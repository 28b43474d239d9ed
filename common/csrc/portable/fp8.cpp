#include "portable/collective.h"
#include "portable/fp8_codec.h"
#include "portable/indexing.h"

namespace llm_kernels {
namespace {

constexpr int kStreamThreads = 256;
constexpr int kRowThreads = 1024;
constexpr int kAmaxThreads = 512;

DEVICE Times per_tensor_factor(float scale) { return {scale == 0 ? 0 : 1 / scale}; }

// A thread loads kDepth items of a row, then scales and stores them.
template <class Codec, int kDepth>
struct Stream : Kernel {
  static constexpr int kThreads = 512;
  Codec codec;
  RowGrid grid;

  struct Work : Codec::Cursor {
    int reach;  // items from the cursor to the end of the row
    typename Codec::Item items[kDepth];
  };

  DEVICE Work work(RowGrid::Place at) const {
    const int64_t reach = at.row < grid.rows ? grid.items - at.item : 0;
    return {codec.at(at.row, at.item), int(least<int64_t>(reach, INT32_MAX)), {}};
  }

  DEVICE void load(Work& work) const {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      work.items[i] = Codec::load(work, i * grid.span(), i * grid.span() < work.reach);
    }
  }

  DEVICE void store(const Work& work, Times scale) const {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i * grid.span() < work.reach) codec.store(work, i * grid.span(), work.items[i], scale);
    }
  }

  DEVICE void divide(RowGrid::Place at, const float* scale) const {
    Work own = work(at);
    if (own.reach <= 0) return;
    await_inputs(own.from, own.to, scale);
    const float divisor = *scale;
    load(own);
    store(own, {1 / divisor});
  }
};

template <class Codec, int kDepth>
struct OneScale : Stream<Codec, kDepth> {
  const float* scale;

  DEVICE void operator()(Kernel::Shared&) const {
    this->divide(this->grid.place(device::block()), scale);
  }
};

template <class Codec>
struct BlockScales : Stream<Codec, 1> {
  const float* scales;
  int64_t row_stride, column_stride;
  Divisor block_rows, block_items;

  DEVICE void operator()(Kernel::Shared&) const {
    const auto at = this->grid.place(device::block());
    this->divide(at, scales + block_rows.divide(at.row).whole * row_stride +
                         block_items.divide(at.item).whole * column_stride);
  }
};

// First launch of a large per-tensor call: a block walks over tiles and writes their amax.
template <class Codec>
struct PartialAmax : Stream<Codec, 4> {
  static constexpr int kThreads = kAmaxThreads;
  using Shared = PerWarp<uint32_t, kThreads>;
  int tiles;
  uint32_t* partials;
  Pairing pairing;

  DEVICE void operator()(Shared& shared) const {
    float amax = 0;
    auto work = this->work(this->grid.place(device::block()));
    pairing.first_awaits_inputs(work.from);
    for (int64_t tile = device::block();;) {
      this->load(work);
#pragma unroll
      for (const auto& item : work.items) amax = Codec::amax(item, amax);
      if ((tile += device::blocks()) >= tiles) break;
      work = this->work(this->grid.place(int(tile)));
    }
    const uint32_t bits = block_max(device::bits_of(amax), shared);
    if (device::thread() == 0) partials[device::block()] = bits;
  }
};

// Second launch: every block folds the partial results. Blocks run from the tensor's end, which the
// first launch has left in the cache.
template <class Codec, int kDepth>
struct ScaleByPartials : Stream<Codec, kDepth> {
  using Shared = PerWarp<uint32_t, kStreamThreads>;
  const uint32_t* partials;
  int count;
  float* scale_out;
  Pairing pairing;

  DEVICE void operator()(Shared& shared) const {
    auto work = this->work(this->grid.place(device::blocks() - 1 - device::block()));
    pairing.second_awaits_inputs(work.from, work.to);
    this->load(work);
    pairing.second_awaits_first();
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kAmaxThreads; i += kStreamThreads) {
      bits = most(bits, partials[least(i + device::thread(), count - 1)]);
    }
    const float scale = device::float_of(block_max(bits, shared)) / max_of(this->codec.format);
    if (device::block() == 0 && device::thread() == 0) *scale_out = scale;
    this->store(work, per_tensor_factor(scale));
  }
};

// A block owns a row and holds kDepth items a thread in registers between finding the amax and
// storing, so it reads the row once. Only what does not fit is read twice.
template <class Codec, int kDepth>
struct RowScale : Kernel {
  static constexpr int kThreads = kRowThreads;
  static constexpr int kResidentBlocks = 1;
  using Shared = PerWarp<uint32_t, kThreads>;
  Codec codec;
  int64_t items;
  Strided<float> scales;
  const float* scale_ub;
  bool per_token;  // otherwise the row is a whole tensor

  DEVICE void operator()(Shared& shared) const {
    const auto cursor = codec.at(device::block(), device::thread());
    const int64_t reach = items - device::thread();
    const int step = device::threads(), near_reach = int(least<int64_t>(reach, INT32_MAX));
    float* scale_out = scales.data + device::block() * scales.stride;
    typename Codec::Item held[kDepth];
    await_inputs(cursor.from, cursor.to, scale_out);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) held[i] = Codec::load(cursor, i * step, i * step < near_reach);
    const float bound = scale_ub ? *scale_ub : INFINITY;

    float amax = 0;
#pragma unroll 1
    for (int64_t item = kDepth * step; item < reach; item += step) {
      amax = Codec::amax(Codec::load(cursor, item, true), amax);
    }
#pragma unroll
    for (const auto& item : held) amax = Codec::amax(item, amax);
    amax = device::float_of(block_max(device::bits_of(amax), shared));

    float scale = device::fmin(amax, bound) / max_of(codec.format);
    if (per_token) scale = device::fmax(scale, min_scale_of(codec.format));
    if (device::thread() == 0) *scale_out = scale;

    const auto store_from = [&](int64_t item, auto scaling) {
#pragma unroll 1
      for (; item < reach; item += step) {
        codec.store(cursor, item, Codec::load(cursor, item, true), scaling);
      }
    };
    const auto store_all = [&](auto scaling) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (i * step < near_reach) codec.store(cursor, i * step, held[i], scaling);
      }
      store_from(kDepth * step, scaling);
    };
    if (!per_token) {
      store_all(per_tensor_factor(scale));
    } else if (amax < Over::kLimit) {
      store_all(Over{scale, 1 / scale});
    } else {
      store_from(0, [scale](float value) { return value / scale; });
    }
  }
};

// Adjacent rows make one long row, which needs no alignment of its own.
Fp8Tensors flattened(Fp8Tensors tensors) {
  const bool adjacent =
      tensors.input.stride == tensors.columns && tensors.out.stride == tensors.columns;
  if (adjacent || tensors.rows == 1) {
    tensors.columns *= tensors.rows;
    tensors.rows = 1;
    tensors.input.stride = tensors.out.stride = 0;
  }
  return tensors;
}

template <class Visit>
void with_depth(int depth, Visit&& visit) {
  depth == 1 ? visit(Int<1>{}) : depth == 2 ? visit(Int<2>{}) : visit(Int<4>{});
}

int stream_depth(int64_t items, const Context& context) {
  return TUNE(depth, items > device::traits(context).cores * 1024 ? 2 : 1);
}

void launch_row_scale(const Fp8Tensors& tensors, Strided<float> scales, const float* scale_ub,
                      bool per_token, Context& context) {
  with_codec(tensors, tensors.columns, context, [&](auto codec) {
    const int64_t items = tensors.columns / codec.kElements;
    const bool few = tensors.rows <= device::traits(context).cores;
    with_depth(TUNE(depth, few && items <= 2048 ? 2 : 4), [&](auto depth) {
      const RowScale<decltype(codec), depth> kernel{{}, codec, items, scales, scale_ub, per_token};
      device::launch(kernel, tensors.rows, threads_for(ceil_div(items, depth), kRowThreads),
                     context);
    });
  });
}

}  // namespace

void launch(const Fp8StaticArgs& args, Context& context) {
  if (args.block_rows < args.rows || args.block_columns < args.columns) {
    return with_codec(args, args.block_columns, context, [&](auto codec) {
      const RowGrid grid(args.rows, args.columns / codec.kElements, kStreamThreads);
      launch_rows(BlockScales<decltype(codec)>{{{}, codec, grid},
                                               args.scale,
                                               args.scale_row_stride,
                                               args.scale_column_stride,
                                               Divisor(args.block_rows),
                                               Divisor(args.block_columns / codec.kElements)},
                  context);
    });
  }
  const Fp8Tensors flat = flattened(args);
  with_codec(flat, flat.columns, context, [&](auto codec) {
    const int64_t items = flat.columns / codec.kElements;
    with_depth(stream_depth(flat.rows * items, context), [&](auto depth) {
      const RowGrid grid(flat.rows, items, TUNE(threads, kStreamThreads), depth);
      launch_rows(OneScale<decltype(codec), depth>{{{}, codec, grid}, args.scale}, context);
    });
  });
}

void launch(const Fp8PerTensorArgs& args, Context& context) {
  const Fp8Tensors flat = flattened(args);
  if (flat.rows == 1 && flat.columns <= TUNE(one_block, 24576)) {
    return launch_row_scale(flat, {args.scale, 0}, nullptr, false, context);
  }
  with_codec(flat, flat.columns, context, [&](auto codec) {
    using Codec = decltype(codec);
    const int64_t items = flat.columns / codec.kElements;
    const RowGrid tiles(flat.rows, items, TUNE(threads, kAmaxThreads), 4);
    const int count = int(least<int64_t>(
        tiles.blocks(), least(TUNE(waves, 4) * device::traits(context).cores, kAmaxThreads)));
    auto* partials = static_cast<uint32_t*>(context.scratch(count * sizeof(uint32_t)));
    device::launch(PartialAmax<Codec>{{{}, codec, tiles}, int(tiles.blocks()), partials, {true}},
                   count, tiles.threads, context);
    with_depth(stream_depth(flat.rows * items, context), [&](auto depth) {
      const RowGrid grid(flat.rows, items, kStreamThreads, depth);
      launch_rows(
          ScaleByPartials<Codec, depth>{{{}, codec, grid}, partials, count, args.scale, {true}},
          context);
    });
  });
}

void launch(const Fp8PerTokenArgs& args, Context& context) {
  launch_row_scale(args, args.scale, args.scale_ub, true, context);
}

}  // namespace llm_kernels
