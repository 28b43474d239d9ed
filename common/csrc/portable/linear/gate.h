// The gated activations that end a product.
#pragma once

#include "launch/linear.h"
#include "portable/activation.h"

namespace llm_kernels {

static_assert(int(Gate::silu) == int(Activation::silu) &&
              int(Gate::gelu) == int(Activation::gelu) &&
              int(Gate::gelu_tanh) == int(Activation::gelu_tanh));

// `kind` is not Gate::none.
template <class T, int N>
DEVICE Pack<T, N> gated(Gate kind, const Pack<T, N>& gate, const Pack<T, N>& up) {
  if (kind == Gate::silu) return gated(Activation::silu, gate, up);
  if (kind != Gate::swigluoai) return gated(Activation(kind), gate, up);
  return Pack<T, N>::of([&](int i) {
    // Comparisons, unlike fmin and fmax, keep a NaN.
    const float g = gate[i] > kOaiLimit ? kOaiLimit : gate[i];
    const float u = up[i] > kOaiLimit ? kOaiLimit : up[i] < -kOaiLimit ? -kOaiLimit : up[i];
    return g * sigmoid(kOaiAlpha * g) * (u + 1);
  });
}

}  // namespace llm_kernels
