#include "portable/linear/parts.h"

#include "portable/indexing.h"
#include "portable/linear/epilogue.h"

namespace llm_kernels {
namespace {

// A thread takes four columns of a linear layer's result.
template <class T>
struct AddParts : Kernel {
  static constexpr int kThreads = 256;
  Product product;
  Parts parts;
  Divisor row_quads;

  DEVICE void operator()(Shared&) const {
    const auto place = row_quads.divide(device::block() * kThreads + device::thread());
    const int token = place.whole, column = 4 * place.rest, width = 4 * int(row_quads.value());
    await_inputs();
    if (token >= product.tokens) return;
    write_result<T, 4>(product, 0, token, column, [&](int half) INLINED {
      return add_quads(0, parts.count, [&](int part) INLINED {
        return Pack<float, 4>::load(parts.at(product, part, token, half * width + column));
      });
    });
  }
};

}  // namespace

Parts make_parts(const Product& product, int count, Context& context) {
  const int64_t bytes = count * product.tokens * product.weight.rows * sizeof(float);
  return {count > 1 ? static_cast<float*>(context.scratch(bytes)) : nullptr, count};
}

void launch_sum(const Product& product, const Parts& parts, Context& context) {
  const int64_t row_quads = width_of(product.weight, product.gate) / 4;
  with_half_type(product.type, [&](auto element) {
    using Chosen = AddParts<decltype(element)>;
    device::launch(Chosen{{}, product, parts, Divisor(row_quads)},
                   ceil_div(product.tokens * row_quads, Chosen::kThreads), Chosen::kThreads,
                   context);
  });
}

}  // namespace llm_kernels
