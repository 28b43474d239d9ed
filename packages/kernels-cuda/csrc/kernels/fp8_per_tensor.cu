#include "portable/fp8_sinks.h"
#include "ptx/mbarrier.h"

namespace llm_kernels {
namespace {

// On an H200 a full cluster takes 1.7 us and two launches 2.1. With twice the threads they tie.
constexpr int kClusterThreads = 512, kDepth = 4;

// One block is 0.06 us faster at 512 items, and 0.08 us slower at 1,024.
constexpr int kMaxOutsideCluster = 768;

// A cluster holds the tensor in registers. Each warp sends its amax to every block.
template <class Codec>
struct PerTensorInCluster : Kernel {
  static constexpr int kThreads = kClusterThreads;
  struct Shared {
    PerWarp<uint32_t, kMaxCluster * kThreads> maxima;
    Mbarrier mbarrier;
  };
  Codec codec;
  int items;
  float* scale_out;

  DEVICE void operator()(Shared& shared) const {
    const int first = device::block() * device::threads() + device::thread();
    const int step = kMaxCluster * device::threads(), senders = kMaxCluster * warps();
    const auto cursor = codec.at(0, first);
    shared.mbarrier.init_in_cluster();
    if (device::thread() == 0) shared.mbarrier.arrive_expect_tx(senders * sizeof(uint32_t));
    await_inputs(cursor.from, cursor.to);

    typename Codec::Item held[kDepth];
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kDepth; ++i)
      held[i] = Codec::load(cursor, i * step, first + i * step < items);
#pragma unroll
    for (const auto& item : held) amax = Codec::amax(item, amax);
    const uint32_t own = device::warp_max(device::bits_of(amax));
    if (lane() < kMaxCluster) {
      shared.mbarrier.store_remote(lane(), &shared.maxima.values[first / device::kWarp], own);
    }
    shared.mbarrier.wait_once();

    const uint32_t bits = device::warp_max(
        shared.maxima.gather(senders, [](uint32_t a, uint32_t b) { return max(a, b); }));
    const float scale = device::float_of(bits) / max_of(codec.format);
    if (first == 0) *scale_out = scale;
    with_reciprocal(scale, [&](auto times) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * step < items) codec.store(cursor.to, i * step, held[i], times);
      }
    });
  }
};

}  // namespace

bool launch_tuned(const Fp8PerTensorArgs& args, Context& context) {
  const Fp8Tensors row = flattened(args);
  if (row.rows > 1 || !device::traits(context).has_clusters()) return false;
  bool suits = false;
  with_codec(row, row.columns, context, [&](auto codec) {
    if constexpr (decltype(codec)::kElements > 1) {
      using Chosen = PerTensorInCluster<decltype(codec)>;
      const int64_t items = row.columns / codec.kElements;
      const int64_t threads = ceil_div(items, kMaxCluster * kDepth);
      suits = items > kMaxOutsideCluster && threads <= kClusterThreads;
      if (!suits) return;
      device::launch(Chosen{{}, codec, int(items), args.scale},
                     {kMaxCluster, threads_for(threads, kClusterThreads),
                      sizeof(typename Chosen::Shared), kMaxCluster},
                     context);
    }
  });
  return suits;
}

}  // namespace llm_kernels
