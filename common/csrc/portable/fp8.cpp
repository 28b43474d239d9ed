#include <numeric>

#include "portable/fp8_sinks.h"
#include "portable/lean.h"

namespace llm_kernels {
namespace {

constexpr int kStreamThreads = 256;
constexpr int kAmaxThreads = 512;

// On an H200, one block takes 1.65 us for 20,000 elements and 2.2 for 32,000; two launches
// take 2.0.
constexpr int kMaxInOneBlock = 24576;

// A thread loads kDepth items of a row, then scales and stores them.
template <class Codec, int kDepth>
struct Stream : Kernel {
  static constexpr int kThreads = kStreamThreads;
  Codec codec;
  RowGrid grid;

  struct Work : Codec::Cursor {
    int reach;  // items from the cursor to the end of the row
    typename Codec::Item items[kDepth];
  };

  DEVICE Work work(RowGrid::Place at) const {
    const int64_t reach = at.row < grid.rows ? grid.items - at.item : 0;
    return {codec.at(at.row, at.item), int(min<int64_t>(reach, INT32_MAX)), {}};
  }

  DEVICE void load(Work& work) const {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      work.items[i] = Codec::load(work, i * grid.span(), i * grid.span() < work.reach);
    }
  }

  DEVICE void store(const Work& work, float scale) const {
    // icpx would leave this a real call, which the SYCL CPU device makes on a misaligned stack.
    with_reciprocal(scale, [&](auto times) __attribute__((always_inline)) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (i * grid.span() < work.reach)
          codec.store(work.to, i * grid.span(), work.items[i], times);
      }
    });
  }

  DEVICE void divide(RowGrid::Place at, const float* scale) const {
    Work own = work(at);
    if (own.reach <= 0) return;
    await_inputs(own.from, own.to, scale);
    const float divisor = *scale;
    load(own);
    store(own, divisor);
  }
};

template <class Codec, int kDepth>
struct OneScale : Stream<Codec, kDepth> {
  const float* scale;

  DEVICE void operator()(Kernel::Shared&) const {
    this->divide(this->grid.place(device::block()), scale);
  }
};

// For one aligned row.
template <class Codec>
struct LeanOneScale : Kernel {
  static constexpr int kThreads = kLeanThreads;
  typename Codec::Cursor first;
  const float* scale;
  uint32_t items;
  Fp8 format;

  DEVICE void operator()(Shared&) const {
    const uint32_t item = device::block() * kThreads + device::thread();
    if (item >= items) return;
    await_inputs(first.from + item * Codec::kElements);
    const float divisor = *scale;
    const auto values = Codec::load(first, item, true);
    device::keep_load_order();
    with_reciprocal(
        divisor, [&](auto times) { Codec{{}, {}, format}.store(first.to, item, values, times); });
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
      bits = max(bits, partials[min(i + device::thread(), count - 1)]);
    }
    const float scale = device::float_of(block_max(bits, shared)) / max_of(this->codec.format);
    if (device::block() == 0 && device::thread() == 0) *scale_out = scale;
    this->store(work, scale);
  }
};

// Calls visit(Int<items a thread>). Four keep a large tensor's blocks few enough to start in time;
// one spreads a small tensor over the most SMs, which saves up to 0.3 us on an H200.
template <class Visit>
void with_depth(int64_t items, const Context& context, Visit&& visit) {
  items > sm_count(context) * 4096 ? visit(Int<4>{}) : visit(Int<1>{});
}

void launch_row_scale(const Fp8Tensors& tensors, Strided<float> scales, const float* scale_ub,
                      bool per_token, Context& context) {
  const auto run = [&](auto codec, int64_t items) {
    using Codec = decltype(codec);
    launch_row_pass<Codec::kElements == 8>(
        Unchanged<Codec>{codec, {Divisor(1), 0}},
        RowScale<Codec, true>{codec, scales, scale_ub, per_token}, tensors.rows, items, 1, context);
  };
  with_codec(tensors, tensors.columns, context, [&](auto codec) {
    if constexpr (decltype(codec)::kElements > 1) {
      run(codec, tensors.columns / codec.kElements);
    } else {
      using T = typename decltype(codec)::Element;
      const Apart<T, kWide<T>> apart(tensors.columns);
      run(ApartCodec<T>{codec, apart}, apart.items);
    }
  });
}

}  // namespace

void launch(const Fp8StaticArgs& args, Context& context) {
  if (args.block_rows < args.rows || args.block_columns < args.columns) {
    return with_codec(args, std::gcd(args.block_columns, args.columns), context, [&](auto codec) {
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
    if constexpr (decltype(codec)::kElements > 1) {
      if (flat.rows == 1 && is_small(flat.columns, context)) {
        using Lean = typename decltype(codec)::template Of<kLeanElements>;
        const auto* input = static_cast<const typename Lean::Element*>(flat.input.data);
        const uint32_t items = uint32_t(flat.columns / kLeanElements);
        return device::launch(
            LeanOneScale<Lean>{
                {}, {input, static_cast<uint8_t*>(flat.out.data)}, args.scale, items, flat.format},
            ceil_div(items, kLeanThreads), kLeanThreads, context);
      }
    }
    const int64_t items = flat.columns / codec.kElements;
    with_depth(flat.rows * items, context, [&](auto depth) {
      const RowGrid grid(flat.rows, items, kStreamThreads, depth);
      launch_rows(OneScale<decltype(codec), depth>{{{}, codec, grid}, args.scale}, context);
    });
  });
}

void launch(const Fp8BlocksArgs& args, Context& context) {
  launch(static_cast<const Fp8StaticArgs&>(args), context);
}

void launch(const Fp8PerTensorArgs& args, Context& context) {
  const Fp8Tensors flat = flattened(args);
  if (flat.rows == 1 && flat.columns <= kMaxInOneBlock) {
    return launch_row_scale(flat, {args.scale, 0}, nullptr, false, context);
  }
  with_codec(flat, flat.columns, context, [&](auto codec) {
    using Codec = decltype(codec);
    const int64_t items = flat.columns / codec.kElements;
    const RowGrid tiles(flat.rows, items, kAmaxThreads, 4);
    const int count = int(min<int64_t>(tiles.blocks(), min(4 * sm_count(context), kAmaxThreads)));
    auto* partials = static_cast<uint32_t*>(context.scratch(count * sizeof(uint32_t)));
    device::launch(PartialAmax<Codec>{{{}, codec, tiles}, int(tiles.blocks()), partials, {true}},
                   count, tiles.threads, context);
    with_depth(flat.rows * items, context, [&](auto depth) {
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
