// How a kernel waits for the one before it, which may still be running when it starts.
#pragma once

#include "portable/block.h"

namespace llm_kernels {

// One value that needs all of these addresses to be worked out.
template <class... Pointee>
DEVICE uintptr_t merged(const Pointee*... addresses) {
  return (reinterpret_cast<uintptr_t>(addresses) | ... | 0);
}

// Arithmetic ahead of a wait is free, so a wait is told the addresses of the first accesses.
template <class... Pointee>
DEVICE void await_with(const Pointee*... addresses) {
  device::await_previous(merged(addresses...));
}

// Precedes a wait, with what is needed only long after it.
template <class... Value>
DEVICE void hold(Value&... values) {
  (device::hold(values), ...);
}

// A kernel may be started while the one before it still runs. It touches no global memory until
// this returns. Only then may the next one start: ahead of its own wait, another library's kernel
// may read what was written two kernels back.
template <class... Pointee>
DEVICE void await_inputs(const Pointee*... addresses) {
  await_with(addresses...);
  device::release_next();
}

// Two launches of one op, where the second needs only scratch memory from the first. If they are
// paired, the first lets the second start once all earlier work is complete, and the second reads
// the op's inputs while the first still runs.
struct Pairing {
  bool paired;

  template <class... Pointee>
  DEVICE void first_awaits_inputs(const Pointee*... addresses) const {
    await_inputs(addresses...);
  }

  template <class... Pointee>
  DEVICE void second_awaits_inputs(const Pointee*... addresses) const {
    if (!paired) await_with(addresses...);
    device::release_next();
  }

  // Comes before any write. Some thread must call it even if none has work, since the next kernel
  // waits only for the second.
  DEVICE void second_awaits_first() const { device::await_previous(); }
};

}  // namespace llm_kernels
