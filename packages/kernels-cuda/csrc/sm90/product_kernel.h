// Hopper's product: a block's first warpgroup loads, and each of the others multiplies.
#pragma once

#include "sm90/product_producer.h"
#include "sm90/product_slab_epilogue.h"
#include "sm90/product_slab_loop.h"
#include "sm90/product_token_epilogue.h"

namespace llm_kernels {

template <class T, WeightFormat kFormat, int kTokens>
struct WgmmaProduct : Kernel {
  using Shared = ProductShared<T, kFormat, kTokens>;
  using Loop = std::conditional_t<Shared::kTokensLeft, TokenLoop<Shared>, SlabLoop<Shared>>;
  using Epilogue =
      std::conditional_t<Shared::kTokensLeft, TokenEpilogue<Shared>, SlabEpilogue<Shared>>;
  static constexpr int kConsumers = Shared::kShape.consumers(Shared::kShape.max_boxes());
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup, kResidentBlocks = 1;
  static constexpr bool kMovesRegisters = kTokens >= 128;
  static constexpr int kProducerRegisters = 56, kConsumerRegisters = kConsumers == 2 ? 224 : 152;
  static_assert(sizeof(Shared) <= Shared::kShape.header_bytes());
  ProductParams p;

  // While the previous kernel still runs, the consumers ask L2 for the first boxes.
  DEVICE void prefetch(const ClusterPlace& place) const {
    constexpr int kLineBytes = 128;
    const Work work = Work::of(place.cluster, p, place);
    const Weight& weight = p.product.weight;
    const int first = place.first_box * Shared::kBoxBytes;
    const int end =
        min(first + p.prefetch_bytes, min(place.end_box, p.boxes - 1) * Shared::kBoxBytes);
#pragma unroll 1
    for (int i = device::thread() - kWarpgroup; i < 2 * p.plan.slabs * kSlabRows;
         i += device::threads() - kWarpgroup) {
      const int row = p.weight_row(work.first_column, i / (2 * kSlabRows), i / 2 % kSlabRows);
      if (work.count <= 0 || row < 0) continue;
      const char* codes = static_cast<const char*>(weight.codes) +
                          work.expert * weight.expert_bytes + row * weight.row_bytes;
#pragma unroll 1
      for (int at = first + i % 2 * kLineBytes; at < end; at += 2 * kLineBytes)
        prefetch_l2(codes + at);
    }
  }

  DEVICE void consume(Shared& shared, int own_warp) const {
    const int consumer = own_warp / kWarpgroupWarps;
    meet_initialised(p);
    const ClusterPlace place(p);
    if (p.prefetch_bytes > 0) prefetch(place);
    Loop loop(p, shared, place, consumer);
    Epilogue epilogue(p, shared, place, consumer);
    if (p.plan.cluster_blocks() > 1) await_cluster();
    for (typename Shared::Jobs::Cursor at;; at.advance()) {
      const auto& job = shared.jobs.wait(at);
      const int count = device::shuffle(job.work.count, 0);
      if (count == Work::kEnd) return;
      typename Loop::Sums sums;
      loop.multiply(sums, count);
      shared.jobs.await_operands(at);
      epilogue.finish(sums, job, Work{0, job.work.first, count, job.work.first_column});
      shared.jobs.release_by_lane(at);
    }
  }

  // The first read of each line of the argument takes 0.1 to 0.6 us, and a warp would meet several
  // in turn. So each warp first asks for another one.
  DEVICE int32_t touch_argument() const {
    constexpr int kLineWords = 16, kLines = offsetof(ProductParams, weights) / (4 * kLineWords);
    static_assert(kLines <= 2 * kWarpgroupWarps);
    int32_t word =
        reinterpret_cast<const int32_t*>(&p)[warp() % (2 * kWarpgroupWarps) * kLineWords];
    hold(word);
    return word;
  }

  DEVICE void operator()(Shared& shared) const {
    const int32_t touched = touch_argument();
    const int own_warp = device::shuffle(warp(), 0);
    if (own_warp / kWarpgroupWarps == 1 && elect_one()) shared.init(p, own_warp - kWarpgroupWarps);
    // A jump to cold code takes as long, so the producer's comes first.
    if (own_warp >= kWarpgroupWarps) {
      if constexpr (kMovesRegisters) grow_registers<kConsumerRegisters>();
      consume(shared, own_warp - kWarpgroupWarps);
    } else {
      if constexpr (kMovesRegisters) shrink_registers<kProducerRegisters>();
      ProductProducer<Shared>(p, shared, own_warp).run();
    }
    if (lane() == 0) shared.touched[own_warp] = touched;  // or the read would be dropped
  }
};

template <WeightFormat kFormat>
void launch_format(const Product& product, const ProductPlan& plan, Context& context) {
  const ProductParams params(product, plan, context);
  with_half_type(product.type, [&](auto element) {
    const auto launch_if = [&](auto tokens) {
      using Chosen = WgmmaProduct<decltype(element), kFormat, decltype(tokens)::value>;
      if (plan.tokens != tokens) return;
      const int consumers = Chosen::Shared::kShape.consumers(plan.slabs * plan.parts);
      const device::Shape shape{
          int64_t{plan.clusters} * plan.cluster_blocks(), (1 + consumers) * kWarpgroup,
          sizeof(typename Chosen::Shared) + params.layout.bytes, plan.cluster_blocks()};
      device::launch(Chosen{{}, params}, shape, context);
    };
    launch_if(Int<16>{}), launch_if(Int<32>{}), launch_if(Int<64>{});
    launch_if(Int<128>{}), launch_if(Int<256>{});
  });
}

}  // namespace llm_kernels
