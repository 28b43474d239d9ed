// Each sorting block places one id a thread. It needs every bucket's count ahead of its ids and in
// all, and it counts the stretch of ids around its own itself: so one stretch takes one launch.
// With more, a first launch counts each stretch, and with very many a second adds those counts up.
#include "portable/bucket_sort.h"

namespace llm_kernels {
namespace {

constexpr int kMaxBuckets = kMaxExperts + 1;
constexpr int kBatch = 8;  // loads that a thread has in flight

// On an H200, one block marks this many places in about the time that its ids take to arrive.
constexpr int kMaxPrefilled = 2048;
// Counting this many ids in every block takes as long as a counting launch.
constexpr int kMaxInOneLaunch = 12288;

// Ids that lie one after another, and need no map.
template <class Id>
struct PlainIds {
  const Id* ids;

  DEVICE const void* address(int32_t position) const { return ids + position; }

  // The buckets of the ids at first, first + kStep and so on, short of `end`.
  template <int kStep, int N>
  DEVICE void find(const Buckets& buckets, int32_t first, int32_t end, int32_t (&found)[N]) const {
    Id values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i * kStep < end - first ? (ids + first)[i * kStep] : -2;
#pragma unroll
    for (int i = 0; i < N; ++i) found[i] = buckets.unmapped(values[i]);
  }
};

struct AnyIds {
  Divisor columns;

  DEVICE const void* address(int32_t) const { return nullptr; }

  template <int kStep, int N>
  DEVICE void find(const Buckets& buckets, int32_t first, int32_t end, int32_t (&found)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool present = i * kStep < end - first;
      const auto [row, column] = columns.divide(present ? first + i * kStep : 0);
      const int32_t bucket = buckets.unmapped(entry(buckets.args.topk_ids, row, column).read());
      found[i] = present ? bucket : buckets.count;
    }
    if (!buckets.args.expert_map.data) return;
#pragma unroll
    for (int32_t& bucket : found) bucket = buckets.mapped(bucket);
  }
};

// Has a block count the ids in [begin, end): those short of `split` into `earlier`, and the rest
// into `later`. All three lie a multiple of kThreads from `begin`, unless they are the ids' end.
template <int kThreads, class Ids>
DEVICE void count_ids(const Buckets& buckets, const Ids& ids, int32_t begin, int32_t split,
                      int32_t end, int32_t* earlier, int32_t* later) {
#pragma unroll 1
  for (int32_t first = begin;; first += kBatch * kThreads) {
    int32_t found[kBatch];
    ids.template find<kThreads>(buckets, first + device::thread(), end, found);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      device::add_shared((i * kThreads < split - first ? earlier : later)[found[i]], 1);
    }
    if (end - first <= kBatch * kThreads) break;
  }
}

struct Stretches {
  int size_log;
  int32_t count;
  int32_t* counts;  // [count, buckets]
  bool summed;      // whether each row includes the rows before it

  DEVICE int32_t begin(int stretch) const { return stretch << size_log; }
  DEVICE int32_t end(int stretch, int32_t ids) const {
    return begin(stretch) + min(1 << size_log, ids - begin(stretch));
  }
};

template <class Ids>
struct CountStretch : Kernel {
  static constexpr int kThreads = 256;
  struct Shared {
    int32_t counts[kMaxBuckets + 1];
  };
  Buckets buckets;
  Ids ids;
  Stretches stretches;
  Pairing pairing;

  DEVICE void operator()(Shared& shared) const {
    const int stretch = device::block();
    const int32_t begin = stretches.begin(stretch);
    int32_t* row = stretches.counts + int64_t{stretch} * buckets.count;
#pragma unroll 1
    for (int b = device::thread(); b <= buckets.count; b += kThreads) shared.counts[b] = 0;
    device::barrier();
    pairing.first_awaits_inputs(ids.address(begin + device::thread()), row);
    count_ids<kThreads>(buckets, ids, begin, 0, stretches.end(stretch, buckets.ids), shared.counts,
                        shared.counts);
    device::barrier();
#pragma unroll 1
    for (int b = device::thread(); b < buckets.count; b += kThreads) row[b] = shared.counts[b];
  }
};

// A block turns one bucket's counts into running totals.
struct SumStretches : Kernel {
  static constexpr int kThreads = 256;
  struct Shared {
    PerWarp<int32_t, kThreads> scan;
    int32_t total;
  };
  Stretches stretches;

  DEVICE void operator()(Shared& shared) const {
    await_inputs();
    for (int32_t first = 0, total = 0; first < stretches.count; first += kThreads) {
      const int64_t stretch = first + device::thread();
      int32_t* count = stretches.counts + stretch * device::blocks() + device::block();
      total += block_scan(stretch < stretches.count ? *count : 0, shared.scan);
      if (stretch < stretches.count) *count = total;
      if (device::thread() == kThreads - 1) shared.total = total;
      device::barrier();
      total = shared.total;
    }
  }
};

// Blocks past the `sorters` write the padding and the tails. Where one block is enough, it marks
// all outputs unused while its ids are on their way.
template <class Ids, int kCapacity, int kBlockThreads>
struct Align : Kernel {
  static constexpr int kThreads = kBlockThreads;
  using Shared = BlockSort<kCapacity, kThreads>;
  Buckets buckets;
  Ids ids;
  Stretches stretches;
  Pairing pairing;
  int sorters;
  int across_log;  // threads that lie across the buckets when they add up the stretches

  DEVICE void add_other_stretches(Shared& sort, int own) const {
    const int across = 1 << across_log, down = kThreads >> across_log;
    const int first = device::thread() >> across_log;
#pragma unroll 1
    for (int b = device::thread() & (across - 1); b < buckets.count; b += across) {
      const auto at = [&](int stretch) {
        return stretches.counts[int64_t{stretch} * buckets.count + b];
      };
      int32_t earlier = 0, later = 0;
      if (stretches.summed) {
        if (first > 0) return;
        earlier = own > 0 ? at(own - 1) : 0;
        later = at(stretches.count - 1) - (own >= 0 ? at(own) : 0);
      } else {
#pragma unroll 1
        for (int base = first; base < stretches.count; base += 2 * kBatch * down) {
          int32_t found[2 * kBatch];
          const int32_t* next = stretches.counts + base * buckets.count + b;
#pragma unroll
          for (int i = 0; i < 2 * kBatch; ++i, next += down * buckets.count) {
            found[i] = base + i * down < stretches.count ? *next : 0;
          }
#pragma unroll
          for (int i = 0; i < 2 * kBatch; ++i) {
            if (base + i * down < own) earlier += found[i];
            if (base + i * down > own) later += found[i];
          }
        }
      }
      device::add_shared(sort.earlier[b], earlier);
      device::add_shared(sort.later[b], later);
    }
  }

  // A warp pads a bucket.
  DEVICE void fill(const Shared& sort) const {
    constexpr int kWarps = kThreads / device::kWarp;
    const int filler = device::block() - sorters, fillers = device::blocks() - sorters;
#pragma unroll 1
    for (int b = filler * kWarps + warp(); b < buckets.count; b += fillers * kWarps) {
      const uint32_t end = buckets.padded(sort.later[b]);
#pragma unroll 1
      for (uint32_t i = uint32_t(sort.later[b]) + lane(); i < end; i += device::kWarp) {
        buckets.args.sorted_ids[i] = buckets.ids;
      }
    }
    buckets.fill_tails(sort.padded_count, filler * kThreads + device::thread(), fillers * kThreads);
  }

  DEVICE void operator()(Shared& sort) const {
    const bool sorts = device::block() < sorters;
    const int32_t first = sorts ? device::block() * kThreads : 0,
                  position = first + device::thread();
    // A filler has no stretch of its own, unless there is but one.
    const int stretch = sorts || !stretches.counts ? first >> stretches.size_log : -1;
    sort.clear(buckets);
    pairing.second_awaits_inputs(ids.address(position));

    int32_t own[1];
    ids.template find<0>(buckets, position, buckets.ids, own);
    if (device::blocks() == 1) {
      buckets.fill_tails(0, device::thread(), kThreads);
      device::add_shared(sort.later[own[0]], 1);
    } else if (stretch >= 0) {
      count_ids<kThreads>(buckets, ids, stretches.begin(stretch), first,
                          stretches.end(stretch, buckets.ids), sort.earlier, sort.later);
    }
    const int rank = sort.enter(buckets, own[0]);
    if (stretches.counts) {
      pairing.second_awaits_first();
      add_other_stretches(sort, stretch);
    }
    sort.lay_out(buckets, (buckets.count + kThreads - 1) / kThreads);
    if (!sorts) return fill(sort);
    sort.place(buckets, position, own[0], rank);
    if (position == 0) *buckets.args.padded_count = sort.padded_count;
  }
};

template <class Ids, int kBits>
struct AlignWarp : Kernel {
  static constexpr int kThreads = 256;
  Buckets buckets;
  Ids ids;

  DEVICE void operator()(Shared&) const {
    await_inputs(ids.address(device::thread()));
    int32_t own[1];
    ids.template find<0>(buckets, device::thread(), buckets.ids, own);
    buckets.fill_tails(0, device::thread(), kThreads);
    device::barrier();
    if (warp() == 0) sort_in_warp<kBits>(buckets, own[0]);
  }
};

template <int kCapacity, int kThreads, class Ids>
void launch_align(const Buckets& buckets, const Ids& ids, Context& context) {
  const device::Traits& gpu = device::traits(context);
  const int32_t places = max(buckets.args.sorted_size, buckets.args.block_experts_size);
  const bool short_outputs = places <= kMaxPrefilled;
  if (short_outputs && buckets.ids <= gpu.warp) {
    const AlignWarp<Ids, ceil_log2(kCapacity)> kernel{{}, buckets, ids};
    return device::launch(kernel, 1, kernel.kThreads, context);
  }

  Stretches stretches{30, 1, nullptr, false};
  Pairing pairing{false};
  if (buckets.ids > kMaxInOneLaunch) {
    stretches.size_log = buckets.ids > 8 << 11 ? 12 : 11;
    stretches.count = int32_t(ceil_div(buckets.ids, 1 << stretches.size_log));
    const int64_t cells = int64_t{stretches.count} * buckets.count;
    stretches.counts = static_cast<int32_t*>(context.scratch(cells * sizeof(int32_t)));
    stretches.summed = cells > 32 * kThreads;
    pairing.paired = !stretches.summed;
    device::launch(CountStretch<Ids>{{}, buckets, ids, stretches, pairing}, stretches.count,
                   CountStretch<Ids>::kThreads, context);
    if (stretches.summed) {
      device::launch(SumStretches{{}, stretches}, buckets.count, SumStretches::kThreads, context);
    }
  }
  const int sorters = int(ceil_div(buckets.ids, kThreads));
  const int64_t unused = max<int64_t>(int64_t{buckets.count} * gpu.warp, places - buckets.ids);
  const int64_t fillers = short_outputs && sorters == 1
                              ? 0
                              : min<int64_t>(ceil_div(unused, 4 * kThreads), sm_count(context));
  const int across_log = min(ceil_log2(buckets.count), ceil_log2(kThreads));
  device::launch(
      Align<Ids, kCapacity, kThreads>{{}, buckets, ids, stretches, pairing, sorters, across_log},
      sorters + fillers, kThreads, context);
}

template <class Ids>
void launch_reading(const Buckets& buckets, const Ids& ids, Context& context) {
  if (buckets.count <= 16) return launch_align<16, 256>(buckets, ids, context);
  if (buckets.count <= 512) return launch_align<512, 256>(buckets, ids, context);
  // With more than four warps, the counts would not fit in 64 KB.
  launch_align<kMaxBuckets, min(128, 4 * device::kWarp)>(buckets, ids, context);
}

}  // namespace

void launch(const MoeAlignArgs& args, Context& context) {
  const Buckets buckets(args);
  const IndexTable& table = args.topk_ids;
  const bool plain = !args.expert_map.data && (args.k == 1 || table.column_stride == 1) &&
                     (args.tokens == 1 || table.row_stride == args.k);
  if (!plain) return launch_reading(buckets, AnyIds{Divisor(args.k)}, context);
  if (table.wide) {
    return launch_reading(buckets, PlainIds<int64_t>{static_cast<int64_t*>(table.data)}, context);
  }
  launch_reading(buckets, PlainIds<int32_t>{static_cast<int32_t*>(table.data)}, context);
}

}  // namespace llm_kernels
