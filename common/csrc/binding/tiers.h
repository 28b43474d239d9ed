// Registers an op with the kernels that the backend has for it, and tries them in order.
//
// The generated code declares every launch() and launch_tuned() ahead of this file, as weak: one
// that the backend does not define is null.
#pragma once

#include <stdexcept>

#include "binding/call.h"

namespace llm_kernels::binding {

template <class Args>
struct TieredCall : Call {
  using Call::Call;

  static auto tuned() { return static_cast<bool (*)(const Args&, Context&)>(launch_tuned); }
  static auto native() { return static_cast<void (*)(const Args&, Context&)>(launch); }

  void run(const Args& args) {
    if (declined) return;
    enter_device();
    if (const auto kernel = tuned(); !kernel || !allows_tuned || !kernel(args, *this)) {
      declined = !native();
      if (!declined) native()(args, *this);
    }
    if (declined && launched) throw std::runtime_error(join({op, ": a kernel declined midway"}));
    launched = true;
  }

  bool declined = false, launched = false;
};

// With a native kernel, the op runs here. Without, it goes to kernels_common/_tiers.py, which first
// calls check_NAME, for these far quicker checks, and then tuned_NAME if that is registered.
template <class OpCall>
struct Registration {
  explicit Registration(const char* name) {
    if (OpCall::native()) {
      register_kernel("", name, [](uint64_t* stack, uint64_t, uint64_t) { serve(stack, true); });
    } else {
      register_kernel("check_", name,
                      [](uint64_t* stack, uint64_t, uint64_t) { serve(stack, false); });
    }
    if (!OpCall::tuned()) return;
    register_kernel("tuned_", name,
                    [](uint64_t* stack, uint64_t, uint64_t) { *stack = serve(stack, true); });
  }

  // False if every kernel declined.
  [[gnu::noinline]] static bool serve(const uint64_t* stack, bool launches) {
    OpCall call(stack);
    call.check_devices();
    call.check();
    call.check_overlaps();
    if (launches && call.writes()) bind(call);
    return !call.declined;
  }
};

}  // namespace llm_kernels::binding
