#include "portable/moe_route.h"

#include "ptx/mbarrier.h"

namespace llm_kernels {
namespace {

// An SM routes four tokens of 256 experts at a time. A cluster lets one launch use several.
struct InCluster {
  int32_t ids[kRouteThreads];
  Mbarrier mbarrier;

  template <class Kernel>
  static void launch(const Kernel& kernel, int blocks, Context& context) {
    device::launch(kernel, {blocks, kRouteThreads, sizeof(typename Kernel::Shared), blocks},
                   context);
  }

  DEVICE void open(int count) {
    if (device::blocks() == 1) return;
    mbarrier.init_in_cluster();
    if (device::block() == 0 && device::thread() == 0)
      mbarrier.arrive_expect_tx(count * sizeof(int32_t));
  }

  DEVICE void send(int position, int32_t id) {
    if (device::blocks() == 1) {
      ids[position] = id;
    } else {
      mbarrier.store_remote(0, &ids[position], id);
    }
  }

  DEVICE void await() {
    device::barrier();
    if (device::blocks() > 1) mbarrier.wait(0);
  }
};

}  // namespace

bool launch_tuned(const MoeRouteArgs& args, Context& context) {
  const int max_blocks = device::traits(context).has_clusters() ? kMaxCluster : 1;
  return try_route<InCluster>(args, max_blocks, context);
}

}  // namespace llm_kernels
