#include "portable/moe_route.h"

#include "cluster.h"

namespace llm_kernels {
namespace {

// A core routes four tokens of 256 experts at a time. A cluster lets one launch use several.
struct InCluster {
  int32_t ids[kRouteThreads];
  Mailbox mailbox;

  static int most_blocks(const Context& context) {
    return device::traits(context).has_clusters() ? kMaxCluster : 1;
  }

  template <class Kernel>
  static void launch(const Kernel& kernel, int blocks, Context& context) {
    device::launch(kernel, {blocks, kRouteThreads, sizeof(typename Kernel::Shared), blocks},
                   context);
  }

  DEVICE void open(int count) {
    if (device::blocks() == 1) return;
    mailbox.open();
    if (device::block() == 0 && device::thread() == 0) mailbox.expect(count * sizeof(int32_t));
  }

  DEVICE void send(int position, int32_t id) {
    if (device::blocks() == 1) {
      ids[position] = id;
    } else {
      mailbox.send(0, &ids[position], id);
    }
  }

  DEVICE void await() {
    device::barrier();
    if (device::blocks() > 1) mailbox.await();
  }
};

}  // namespace

void launch(const MoeRouteArgs& args, Context& context) { launch_route<InCluster>(args, context); }

}  // namespace llm_kernels
