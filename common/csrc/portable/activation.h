// Activations on the hardware's approximate exp2 and reciprocal. Each is x times a share between 0
// and 1, which keeps its relative accuracy far into the negative tail.
#pragma once

#include "launch/activation.h"
#include "portable/pack.h"

namespace llm_kernels {

// 1 / (1 + 2^power).
DEVICE float logistic(float power) { return device::fast_reciprocal(1 + device::fast_exp2(power)); }

DEVICE float sigmoid(float x) { return logistic(x * -kLog2E); }

// The normal distribution function. Its tail at a is t * P(t) * exp(-a^2 / 2), t = 1 / (1 + a / 4),
// where P is a least-squares fit of the relative error for a from 0 to 14.
DEVICE float normal_share(float x) {
  constexpr float kFit[] = {0.0261691287f, -0.154904515f, 0.300298393f,
                            -0.210382566f, 0.204811439f,  0.0316794775f,
                            0.104053244f,  0.0984755531f, 0.0997998193f};
  const float t = device::fast_reciprocal(device::fma(device::fabs(x), 0.25f, 1));
  float fit = kFit[0];
#pragma unroll
  for (int i = 1; i < int(sizeof kFit / sizeof fit); ++i) fit = device::fma(fit, t, kFit[i]);
  const float tail = fit * t * device::fast_exp2(x * x * (-kLog2E / 2));
  return x < 0 ? tail : 1 - tail;
}

DEVICE float activate(Activation activation, float x) {
  // (1 + tanh(u)) / 2 is sigmoid(2u), for u = sqrt(2 / pi) * (x + 0.044715 x^3).
  constexpr float kLinear = -2 * 0.797884561f * kLog2E, kCubic = kLinear * 0.044715f;
  return x * (activation == Activation::silu   ? sigmoid(x)
              : activation == Activation::gelu ? normal_share(x)
                                               : logistic(x * device::fma(x * x, kCubic, kLinear)));
}

template <class T, int N>
DEVICE Pack<T, N> gated(Activation activation, const Pack<T, N>& gate, const Pack<T, N>& up) {
  const auto active = Pack<T, N>::of([&](int i) { return activate(activation, gate[i]); });
  return Pack<T, N>::of([&](int i) { return active[i] * up[i]; });
}

}  // namespace llm_kernels
