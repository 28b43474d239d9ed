#include "linear/kernels.h"
#include "linear/stream_product.h"

namespace llm_kernels {

bool try_streamed(const LinearArgs& args, Context& context) {
  const Weight& weight = args.weight;
  if (context.batch_invariant || args.tokens > 8 || weight.order || weight.columns > 1 << 17 ||
      !suits_stream(weight, args.gate, args.type) ||
      !aligned(16, args.quantised ? 1 : 2, args.input.data, args.input.stride)) {
    return false;
  }
  bool launched;
  with_format(weight, args.type, [&](auto format) {
    using Format = decltype(format);
    launched = Format::kInt4 && has_long_groups(weight, args.type)
                   ? StreamProduct<Format, 8, Format::kInt4, 12, 2, 3>::try_launch(args, context)
                   : StreamProduct<Format, 8, false, 12, 2, 3>::try_launch(args, context);
  });
  return launched;
}

}  // namespace llm_kernels
