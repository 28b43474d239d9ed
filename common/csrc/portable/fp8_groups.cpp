#include "portable/activation.h"
#include "portable/fp8_sinks.h"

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

// Quantises what make_source(the plain source) gives.
template <class Codec, class MakeSource>
void launch_groups(const Fp8PerGroupArgs& args, const Codec& codec, MakeSource make_source,
                   double fills, Context& context) {
  const Groups groups{Divisor(args.columns / args.group_size), args.group_size / codec.kElements};
  const GroupScale<Codec> sink{
      codec,    groups,           args.scales, args.scale_row_stride, args.scale_column_stride,
      args.eps, args.power_of_two};
  launch_row_pass<Codec::kElements == 8>(make_source(Unchanged<Codec>{codec, groups}), sink,
                                         args.rows * groups.per_row.value(), groups.items, fills,
                                         context);
}

}  // namespace

void launch(const Fp8PerGroupArgs& args, Context& context) {
  with_codec(args, args.group_size, context, [&](auto codec) {
    // With few registers, an SM holds twice the threads.
    launch_groups(args, codec, [](auto plain) { return plain; }, 2, context);
  });
}

void launch(const SiluFp8Args& args, Context& context) {
  with_codec(args, args.group_size, context, [&](auto codec) {
    using Codec = decltype(codec);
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
