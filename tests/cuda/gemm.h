// An op for the tests alone: out[batch] = a[batch] * b, in fp32.
#pragma once

#include "launch/types.h"

namespace llm_kernels {

enum class Element { f16, bf16, e4m3 };

struct GemmConfig {
  const char* name;
  Element element;
  int n;  // of a tile
  bool a_in_registers, b_mn_major;
  int rank;  // of `a` and `out`; each batch dimension has size 2
  int cluster;
};

// Each of the first rows differs from "plain" in one thing, so that a failure names its cause.
constexpr GemmConfig kConfigs[] = {
    {"plain", Element::f16, 64, false, false, 2, 1},
    {"bf16", Element::bf16, 64, false, false, 2, 1},
    {"e4m3", Element::e4m3, 64, false, false, 2, 1},
    {"registers", Element::f16, 64, true, false, 2, 1},
    {"mn-major", Element::f16, 64, false, true, 2, 1},
    {"5d", Element::f16, 64, false, false, 5, 1},
    {"cluster", Element::f16, 64, false, false, 2, 2},
    {"n8-3d", Element::f16, 8, false, false, 3, 1},
    {"n16-4d", Element::bf16, 16, false, false, 4, 1},
    {"n32-e4m3-registers", Element::e4m3, 32, true, false, 2, 1},
    {"n96", Element::f16, 96, false, false, 2, 1},
    {"n128-registers-mn-major", Element::bf16, 128, true, true, 2, 1},
    {"n192-mn-major", Element::bf16, 192, false, true, 2, 1},
    {"n256", Element::bf16, 256, false, false, 2, 1},
};

struct Report {
  int arch;  // that the kernel which ran was written for
  int timeouts, misaligned;
};

struct GemmArgs {
  int config;
  Matrix out;  // [batches * m, n]
  Matrix a;    // [batches * m, k]
  Matrix b;    // [n, k], or [k, n] if it is MN-major
  int m, n, k;
  Report* report;
};

bool launch_tuned(const GemmArgs& args, Context& context);
bool launch_sm80(const GemmArgs& args, Context& context);

}  // namespace llm_kernels
