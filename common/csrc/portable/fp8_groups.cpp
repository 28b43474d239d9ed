#include "portable/activation.h"
#include "portable/fp8_sinks.h"
#include "portable/lean.h"

namespace llm_kernels {
namespace {

// The source whose items are gated SiLU of a codec's input.
template <class Codec>
struct GatedSilu {
  using Item = typename Codec::Item;
  Unchanged<Codec> gates;
  int64_t width;

  struct Reader {
    typename Unchanged<Codec>::Reader gates, ups;

    template <class Use>
    DEVICE auto addresses(Use use) {
      return use(gates.cursor.from, ups.cursor.from);
    }

    DEVICE Item again(int64_t item) const {
      return gated(Activation::silu, gates.again(item), ups.again(item));
    }

    template <class Share>
    DEVICE void read(Share& share) const {
      Share other = share;
      gates.read(share);
      ups.read(other);
      device::keep_load_order();
      share.each_held([&](int i, int, bool) {
        share.held[i] = gated(Activation::silu, share.held[i], other.held[i]);
      });
    }
  };

  DEVICE Reader at(int64_t number, int item) const {
    Reader reader{gates.at(number, item), gates.at(number, item)};
    reader.ups.cursor.from += width;
    return reader;
  }
};

// A thread holds one item, and the lanes of a group find its amax.
template <class WideCodec, int kGroup, int kWanted, bool kGated>
struct LeanGroups : Kernel {
  static constexpr int elements_for(int warp) { return max(kWanted, kGroup / warp); }
  static constexpr int kThreads = kLeanThreads * kWanted / kLeanElements;
  static constexpr int N = elements_for(device::kWarp), kLanes = kGroup / N;
  using Codec = typename WideCodec::template Of<N>;
  using T = typename WideCodec::Element;
  const T* input;
  uint8_t* out;
  LeanGrid grid;
  uint32_t input_stride, out_stride;
  float* scales;
  uint32_t scale_row_stride, scale_column_stride;
  float eps;
  Fp8 format;
  bool power_of_two;

  DEVICE void operator()(Shared&) const {
    const auto [row, item, exists] = grid.place(kThreads);
    const T* from = lean_row(input, row, input_stride) + item * N;
    await_inputs(from);
    auto values = Pack<T, N>::load(from);
    if constexpr (kGated)
      values = gated(Activation::silu, values, Pack<T, N>::load(from + grid.row_items * N));
    uint8_t* codes = lean_row(out, row, out_stride);
    float* own_scale =
        lean_row(lean_row(scales, row, scale_row_stride), item / kLanes, scale_column_stride);
    const uint32_t amax = lanes_max<kLanes>(device::bits_of(Codec::amax(values, 0)));
    const float scale = group_scale(device::float_of(amax), eps, format, power_of_two);
    if (!exists) return;
    if (item % kLanes == 0) *own_scale = scale;
    Codec{{}, {}, format}.store(codes, item, values, Times{1 / scale});
  }
};

// For aligned 16-bit rows in the usual groups. One load a thread is too little for a large tensor.
template <bool kGated, class Codec>
bool try_lean(const Fp8PerGroupArgs& args, Context& context) {
  if constexpr (Codec::kElements == 8) {
    const int64_t elements = args.rows * args.columns;
    if ((args.group_size != 64 && args.group_size != 128) ||
        (!kGated && !is_small(elements, context, 4)) ||
        !suits_lean(elements / 4, args.input.stride, args.out.stride, args.scale_row_stride,
                    args.scale_column_stride)) {
      return false;
    }
    const auto run = [&](auto group, auto wanted) {
      using Chosen = LeanGroups<Codec, group, wanted, kGated>;
      const int64_t items = args.columns / Chosen::elements_for(device::traits(context).warp);
      launch_lean(Chosen{{},
                         static_cast<const typename Codec::Element*>(args.input.data),
                         static_cast<uint8_t*>(args.out.data),
                         {args.rows, items},
                         uint32_t(args.input.stride),
                         uint32_t(args.out.stride),
                         args.scales,
                         uint32_t(args.scale_row_stride),
                         uint32_t(args.scale_column_stride),
                         args.eps,
                         args.format,
                         args.power_of_two},
                  context);
    };
    const auto with_group = [&](auto wanted) {
      args.group_size == 64 ? run(Int<64>{}, wanted) : run(Int<128>{}, wanted);
    };
    is_small(elements, context) ? with_group(Int<kLeanElements>{}) : with_group(Int<8>{});
  }
  return Codec::kElements == 8;
}

// Quantises what make_source(the plain source) gives.
template <class Codec, class MakeSource>
void launch_groups(const Fp8PerGroupArgs& args, const Codec& codec, MakeSource make_source,
                   double fills, Context& context) {
  const ColumnGroups groups{Divisor(args.columns / args.group_size),
                            args.group_size / codec.kElements};
  const GroupScale<Codec> sink{
      codec,    groups,           args.scales, args.scale_row_stride, args.scale_column_stride,
      args.eps, args.power_of_two};
  constexpr bool kMayBeMedium = false;  // groups of over 256 columns are rare
  launch_row_pass<Codec::kElements == 8, kMayBeMedium>(make_source(Unchanged<Codec>{codec, groups}),
                                                       sink, args.rows * groups.per_row.value(),
                                                       groups.items, fills, context);
}

}  // namespace

void launch(const Fp8PerGroupArgs& args, Context& context) {
  with_codec(args, args.group_size, context, [&](auto codec) {
    if (try_lean<false, decltype(codec)>(args, context)) return;
    // With few registers, an SM holds twice the threads.
    launch_groups(args, codec, [](auto plain) { return plain; }, 2, context);
  });
}

void launch(const SiluFp8Args& args, Context& context) {
  with_codec(args, args.group_size, context, [&](auto codec) {
    using Codec = decltype(codec);
    if (try_lean<true, Codec>(args, context)) return;
    if constexpr (Codec::kElements > 1) {
      // Two items are four loads here, which keep the memory busy at any size.
      launch_groups(
          args, codec, [&](auto plain) { return GatedSilu<Codec>{plain, args.columns}; }, INFINITY,
          context);
    } else {
      Fp8PerGroupArgs rest = args;
      rest.input = scratch_input(args, context);
      launch(GatedArgs{as_rows(rest.input),
                       as_rows(args.input),
                       {args.rows, 1, 1},
                       args.columns,
                       args.type,
                       Activation::silu},
             context);
      launch(rest, context);
    }
  });
}

}  // namespace llm_kernels
