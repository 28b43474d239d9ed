// A stable counting sort of the flat ids by expert. Each block sorts one chunk of the ids. It needs
// every bucket's count before its chunk and in all: for few ids every block counts them itself, in
// one launch; for many, a first launch counts each chunk.
#include "launch/moe.h"
#include "portable/collective.h"
#include "portable/indexing.h"

namespace llm_kernels {
namespace {

constexpr int kMaxBuckets = kMaxExperts + 1;
constexpr int kBatch = 8;  // ids that a thread has in flight

struct Buckets {
  IndexTable ids;
  Divisor columns;
  Indices expert_map;
  int32_t size, count;  // ids, and buckets
  int32_t shift;        // bucket - id

  // The buckets of the ids at first, first + step and so on; -1 if dropped, or from `end` up.
  template <int N>
  DEVICE void find(int64_t first, int step, int32_t end, int32_t (&buckets)[N]) const {
    int64_t values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto [row, column] =
          columns.divide(int32_t(least<int64_t>(first + i * step, size - 1)));
      values[i] = entry(ids, row, column).read();
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      buckets[i] = first + i * step < end ? or_none(uint64_t(values[i]) + shift, count) : -1;
    }
    if (!expert_map.data) return;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = read(expert_map, most(buckets[i], 0));
#pragma unroll
    for (int i = 0; i < N; ++i) buckets[i] = buckets[i] < 0 ? -1 : or_none(values[i], count);
  }

  // Has the block call visit(position, bucket) for the kept ids in [begin, end).
  template <int N, class Visit>
  DEVICE void visit_all(int32_t begin, int32_t end, Visit visit) const {
    const int step = device::threads();
#pragma unroll 1
    for (int64_t first = int64_t{begin} + device::thread(); first < end; first += N * step) {
      int32_t buckets[N];
      find(first, step, end, buckets);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (buckets[i] >= 0) visit(int32_t(first + i * step), buckets[i]);
      }
    }
  }
};

struct Chunks {
  int32_t size, count;
  int32_t* counts;  // [chunks, buckets], or null if each block counts for itself

  DEVICE int32_t begin(int chunk, int32_t ids) const {
    return int32_t(least<int64_t>(int64_t{chunk} * size, ids));
  }
};

struct CountChunks : Kernel {
  static constexpr int kThreads = 512;
  struct Shared {
    int32_t counts[kMaxBuckets];
  };
  Buckets buckets;
  Chunks chunks;

  DEVICE void operator()(Shared& shared) const {
    const int chunk = device::block();
    for (int b = device::thread(); b < buckets.count; b += kThreads) shared.counts[b] = 0;
    device::barrier();
    await_inputs();
    buckets.visit_all<2>(chunks.begin(chunk, buckets.size), chunks.begin(chunk + 1, buckets.size),
                         [&](int32_t, int32_t b) { device::add_shared(shared.counts[b], 1); });
    device::barrier();
    for (int b = device::thread(); b < buckets.count; b += kThreads) {
      chunks.counts[chunk * buckets.count + b] = shared.counts[b];
    }
  }
};

// How many ids of one bucket each warp holds in the current round, a byte a warp.
template <int kThreads>
struct WarpCounts {
  static constexpr int kWords = ceil_div(kThreads / device::kWarp, 4);
  alignas(least(16, 4 * kWords)) uint32_t words[kWords];

  DEVICE void set(int count) { reinterpret_cast<uint8_t*>(words)[warp()] = uint8_t(count); }

  DEVICE int in_earlier_warps() const {
    uint32_t halves = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int bytes = clamp(warp() - 4 * i, 0, 4);
      const uint32_t word = words[i] & uint32_t((uint64_t{1} << 8 * bytes) - 1);
      halves += (word & 0x00FF00FF) + (word >> 8 & 0x00FF00FF);
    }
    return (halves & 0xFFFF) + (halves >> 16);
  }
};

// A round places one id a thread: after its bucket's earlier rounds, earlier warps and earlier
// lanes. Padding and tails are spread over all blocks, including any that have no chunk.
template <int kCapacity, int kMaxThreads>
struct Align : Kernel {
  static constexpr int kThreads = kMaxThreads;
  struct Shared {
    WarpCounts<kThreads> round[kCapacity];
    int32_t next[kCapacity];  // the count before the chunk; then the bucket's next free place
    int32_t end[kCapacity];   // the count from the chunk on; then where the bucket's ids end
    PerWarp<int32_t, kThreads> scan;
    int32_t padded_count;
  };
  MoeAlignArgs args;
  Buckets buckets;
  Chunks chunks;
  Divisor block_size;
  int bucket_bits;  // enough for any bucket + 1

  DEVICE int32_t padding_after(int32_t count) const {
    const int32_t rest = block_size.divide(count).rest;
    return rest == 0 ? 0 : args.block_size - rest;
  }

  DEVICE void count(Shared& shared, int32_t begin, int32_t own) const {
    if (chunks.counts) return add_up_chunks(shared);
    const auto add = [&](int32_t position, int32_t b) {
      device::add_shared(position < begin ? shared.next[b] : shared.end[b], 1);
    };
    if (begin == 0 && buckets.size <= device::threads()) {
      if (own >= 0) add(0, own);
    } else if (buckets.size <= device::threads()) {
      buckets.visit_all<1>(0, buckets.size, add);
    } else {
      buckets.visit_all<kBatch>(0, buckets.size, add);
    }
  }

  // Threads lie across the buckets, and those left over share out the chunks.
  DEVICE void add_up_chunks(Shared& shared) const {
    const int across = least(buckets.count, kThreads), down = kThreads / across;
    const int first = device::thread() / across;
    if (first >= down) return;
    for (int b = device::thread() % across; b < buckets.count; b += across) {
      int32_t before = 0, all = 0;
      for (int base = first; base < chunks.count; base += 16 * down) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int chunk = base + i * down;
          const int32_t found = chunks.counts[least(chunk, chunks.count - 1) * buckets.count + b];
          all += chunk < chunks.count ? found : 0;
          before += chunk < least(chunks.count, device::block()) ? found : 0;
        }
      }
      device::add_shared(shared.next[b], before);
      device::add_shared(shared.end[b], all - before);
    }
  }

  // Turns the counts into places. A thread takes `each` adjacent buckets.
  DEVICE void lay_out(Shared& shared, int each) const {
    const int first = device::thread() * each, last = least(first + each, buckets.count);
    int32_t padded = 0;
#pragma unroll 1
    for (int b = first; b < last; ++b) {
      const int32_t total = shared.next[b] + shared.end[b];
      padded += total + padding_after(total);
    }
    int32_t start =
        (buckets.count <= device::kWarp ? warp_scan(padded) : block_scan(padded, shared.scan)) -
        padded;
#pragma unroll 1
    for (int b = first; b < last; ++b) {
      const int32_t next = start + shared.next[b], end = next + shared.end[b];
      shared.next[b] = next;
      shared.end[b] = end;
      start = end + padding_after(end);
      if (b == buckets.count - 1) shared.padded_count = start;
    }
  }

  DEVICE void fill_unused(const Shared& shared) const {
    const int64_t first = int64_t{device::block()} * device::threads() + device::thread();
    const int step = device::blocks() * device::threads();
    const int32_t used = shared.padded_count;
    if (first == 0) *args.padded_count = used;
#pragma unroll 1
    for (int64_t i = first; i < int64_t{buckets.count} * args.block_size; i += step) {
      const auto [b, slot] = block_size.divide(i);
      const int32_t end = shared.end[b];
      if (slot < padding_after(end)) args.sorted_ids[end + slot] = buckets.size;
    }
#pragma unroll 1
    for (int64_t i = used + first; i < args.sorted_size; i += step)
      args.sorted_ids[i] = buckets.size;
#pragma unroll 1
    for (int64_t i = block_size.divide(used).whole + first; i < args.block_experts_size;
         i += step) {
      args.block_experts[i] = -1;
    }
  }

  DEVICE void operator()(Shared& shared) const {
    const int32_t begin = chunks.begin(device::block(), buckets.size);
    const int32_t end = chunks.begin(device::block() + 1, buckets.size);
    const int step = device::threads(), each = (buckets.count + step - 1) / step;
    for (int b = device::thread(); b < buckets.count; b += step) {
      shared.round[b] = {};
      shared.next[b] = shared.end[b] = 0;
    }
    device::barrier();
    await_inputs();

    int32_t own[1];
    buckets.find(int64_t{begin} + device::thread(), 0, end, own);
    count(shared, begin, own[0]);
    for (int64_t first = begin;; first += step) {
      const int32_t b = own[0];
      const bool last = first + step >= end;
      if (!last) buckets.find(first + step + device::thread(), 0, end, own);
      const device::LaneMask same = lanes_matching(b + 1, bucket_bits);
      const int rank = device::count_lanes(same & lanes_below());
      const bool leads = b >= 0 && rank == 0;
      if (leads) shared.round[b].set(device::count_lanes(same));
      device::barrier();
      if (first == begin) {
        lay_out(shared, each);
        device::barrier();
      }
      if (b >= 0) {
        const int32_t place = shared.next[b] + shared.round[b].in_earlier_warps() + rank;
        args.sorted_ids[place] = int32_t(first + device::thread());
        const auto [block, slot] = block_size.divide(place);
        if (slot == 0) args.block_experts[block] = b - buckets.shift;
      }
      if (last) break;
      device::barrier();
      if (leads) {
        device::add_shared(shared.next[b], device::count_lanes(same));
        shared.round[b].set(0);
      }
      device::barrier();
    }
    fill_unused(shared);
  }
};

// Up to a warp of ids need no counters: comparing them bit by bit tells each lane which lanes come
// before it. Every warp of every block does that, and then fills its share of the outputs.
struct AlignWarp : Kernel {
  static constexpr int kThreads = 256;
  MoeAlignArgs args;
  Buckets buckets;
  Divisor block_size;
  int bucket_bits;

  DEVICE void operator()(Shared&) const {
    const int32_t first = device::block() * kThreads + device::thread();
    const auto [own_block, own_slot] = block_size.divide(first);
    const int32_t first_block = block_size.divide(first - lane()).whole;
    const int32_t last_block = block_size.divide(first - lane() + device::kWarp - 1).whole;
    await_inputs();

    int32_t b[1];
    buckets.find(lane(), 0, buckets.size, b);
    device::LaneMask same = device::ballot(b[0] >= 0), smaller = 0;
#pragma unroll 4
    for (int bit = bucket_bits - 1; bit >= 0; --bit) {
      const bool set = b[0] >> bit & 1;
      const device::LaneMask ones = device::ballot(set);
      smaller |= set ? same & ~ones : 0;
      same &= set ? ones : ~ones;
    }
    const auto [whole, slot] = block_size.divide(device::count_lanes(same & lanes_below()));
    const device::LaneMask leaders = device::ballot(b[0] >= 0 && slot == 0);
    const int32_t block = b[0] < 0 ? -1 : device::count_lanes(leaders & smaller) + whole;
    const int32_t used = device::count_lanes(leaders);

    // A thread fills its own place unless an id goes there.
    bool taken = false;
    for (int32_t at = first_block; at <= least(last_block, used - 1); ++at) {
      const int32_t size = device::count_lanes(device::ballot(block == at));
      taken |= at == own_block && own_slot < size;
    }
    if (first < args.sorted_size && !taken) args.sorted_ids[first] = buckets.size;
    if (first >= used && first < args.block_experts_size) args.block_experts[first] = -1;
    if (first == 0) *args.padded_count = used * args.block_size;
    if (first < device::kWarp && block >= 0) {
      args.sorted_ids[block * args.block_size + slot] = lane();
      if (slot == 0) args.block_experts[block] = b[0] - buckets.shift;
    }
  }
};

template <int kCapacity, int kThreads>
void launch_align(const MoeAlignArgs& args, const Buckets& buckets, Context& context) {
  const bool counted = buckets.size > TUNE(one_launch, 4096);
  const int threads =
      counted ? kThreads : threads_for(most(buckets.size, most(buckets.count, 128)), kThreads);
  Chunks chunks{};
  chunks.size = int32_t(
      round_up(ceil_div(buckets.size, least(TUNE(chunks, 64), 32768 / buckets.count)), threads));
  chunks.count = int32_t(ceil_div(buckets.size, chunks.size));
  if (counted) {
    chunks.counts =
        static_cast<int32_t*>(context.scratch(sizeof(int32_t) * chunks.count * buckets.count));
    device::launch(CountChunks{{}, buckets, chunks}, chunks.count, CountChunks::kThreads, context);
  }
  const int64_t unused =
      most<int64_t>(int64_t{buckets.count} * args.block_size, args.sorted_size - buckets.size);
  const int64_t fillers =
      least<int64_t>(ceil_div(unused, TUNE(fill, 1) * threads), device::traits(context).cores);
  const Align<kCapacity, kThreads> kernel{
      {}, args, buckets, chunks, Divisor(args.block_size), ceil_log2(buckets.count + 1)};
  device::launch(kernel, most<int64_t>(chunks.count, fillers), threads, context);
}

}  // namespace

void launch(const MoeAlignArgs& args, Context& context) {
  const int32_t shift = args.keep_unrouted;
  const Buckets buckets{args.topk_ids,        Divisor(args.k),      args.expert_map,
                        args.tokens * args.k, args.experts + shift, shift};
  const int32_t places = most(args.sorted_size, args.block_experts_size);
  if (buckets.size <= TUNE(one_warp, device::traits(context).warp) && places <= 1 << 16) {
    const AlignWarp kernel{{}, args, buckets, Divisor(args.block_size), ceil_log2(buckets.count)};
    device::launch(kernel, ceil_div(places, kernel.kThreads), kernel.kThreads, context);
  } else if (buckets.count > 1024) {
    launch_align<kMaxBuckets, 128>(args, buckets, context);
  } else if (TUNE(threads, 512) == 1024) {
    launch_align<512, 1024>(args, buckets, context);
  } else if (TUNE(threads, 512) == 256) {
    launch_align<1024, 256>(args, buckets, context);
  } else {
    launch_align<1024, 512>(args, buckets, context);
  }
}

}  // namespace llm_kernels
