// What each AMD target can do. The host and the device code both read it here, so they agree.
#pragma once

#include <optional>
#include <string_view>

#include "launch/fp8.h"

namespace llm_kernels::device {

struct Target {
  std::string_view name;  // such as gfx942

  constexpr bool is(std::string_view family) const {
    return name.size() >= family.size() && std::string_view(name.data(), family.size()) == family;
  }

  // RDNA can run waves of 64 too, but HIP compiles for 32.
  constexpr int warp() const { return is("gfx9") ? 64 : 32; }

  // gfx908 lacks the bf16 instruction that the kernels use.
  constexpr bool has_mfma() const { return is("gfx90a") || is("gfx94") || is("gfx95"); }

  constexpr bool has_wmma() const { return is("gfx11") || is("gfx120"); }

  // The format that the hardware converts to.
  constexpr std::optional<Fp8> fp8() const {
    if (is("gfx94")) return Fp8::e4m3fnuz;
    if (is("gfx95") || is("gfx12")) return Fp8::e4m3fn;
    return std::nullopt;
  }
};

}  // namespace llm_kernels::device
