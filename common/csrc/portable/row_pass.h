// A kernel for ops that reduce a row and then rewrite it: a source makes the row's items, and a
// sink writes them. A fusion is one op's source with another's sink, so it has the same bits.
#pragma once

#include "portable/collective.h"
#include "portable/indexing.h"

namespace llm_kernels {

constexpr int kRowThreads = 1024;
constexpr int kShortItems = 32, kShortTeam = 4;
constexpr int kMediumItems = 128, kMediumTeam = 32;

// One thread's share of a row: every step-th item, counted from its first. The first kDepth stay in
// registers, so that a row is read once. Only what does not fit is made again.
template <class Item, int kLanes, int kCount>
struct Share {
  static constexpr int kDepth = kCount;
  // How many threads of the row's largest team this one stands for.
  static constexpr int kStandsFor = kLanes == kMediumTeam ? kDepth : kDepth / 2;
  Group<kLanes> group;
  int64_t reach;  // items from the thread's first to the end of the row
  int near_reach;
  bool leads;  // whether the thread writes what there is one of for the row
  Item held[kDepth];

  static DEVICE int step() { return kLanes == kRowThreads ? device::threads() : kLanes; }

  // Calls visit(i, item, whether it exists) for each place in `held`.
  template <class Visit>
  DEVICE void each_held(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) visit(i, i * step(), i * step() < near_reach);
  }

  // Calls visit(item) for the items from the thread's n-th on.
  template <class Visit>
  DEVICE void each_from(int n, Visit visit) const {
#pragma unroll 1
    for (int64_t item = n * step(); item < reach; item += step()) visit(item);
  }

  // Calls visit(item, its values) for all items.
  template <class Reader, class Visit>
  DEVICE void each(const Reader& reader, Visit visit) const {
    each_held([&](int i, int item, bool exists) {
      if (exists) visit(item, held[i]);
    });
    each_from(kDepth, [&](int64_t item) { visit(item, reader.again(item)); });
  }
};

// kLanes threads own a row: a few lanes if it is short, 32 if it is medium, and otherwise the
// block.
template <int kLanes>
struct RowTeams : Kernel {
  static constexpr bool kBlock = kLanes == kRowThreads;
  static constexpr int kThreads = kBlock ? kRowThreads : 256;
  static constexpr int kResidentBlocks = kRowThreads / kThreads;
  using Shared = typename Group<kLanes>::Shared;

  template <class Index>
  static DEVICE Index own_row() {
    return Index(device::block()) * (kThreads / kLanes) + unsigned(device::thread()) / kLanes;
  }
};

// source.at(row, first item) gives a reader, whose read(share) fills `held` and whose again(item)
// makes any item after that. sink.at(row, first item) gives a writer, with write(share, reader).
// The addresses(use) of either passes its pointers to `use`.
template <class Source, class Sink, int kLanes, int kDepth>
struct RowPass : RowTeams<kLanes> {
  Source source;
  Sink sink;
  int64_t rows, items;

  DEVICE void operator()(typename Group<kLanes>::Shared& shared) const {
    const int member = Group<kLanes>::member();
    const int64_t row = RowPass::template own_row<int64_t>();
    const bool exists = RowPass::kBlock || row < rows;
    const int64_t reach = exists ? items - member : 0;
    Share<typename Source::Item, kLanes, kDepth> share{
        Group<kLanes>(shared), reach, int(min<int64_t>(reach, INT32_MAX)), exists && member == 0};
    auto reader = source.at(row, member);
    auto writer = sink.at(row, member);
    const auto as_one = [](auto*&... addresses) {
      if constexpr (kDepth == 2) hold(addresses...);  // four items leave no registers for that
      return reinterpret_cast<const void*>(merged(addresses...));
    };
    await_inputs(reader.addresses(as_one), writer.addresses(as_one));
    writer.prepare();
    reader.read(share);
    writer.write(share, reader);
  }
};

// Whether a team holds all of a row in its registers.
constexpr bool is_held_whole(int64_t items) {
  return items <= 4 * (items <= kShortItems ? kShortTeam : kRowThreads);
}

// A thread holds four items. With kMaySpread, twice the threads hold two each until they fill the
// device `fills` times: on an H200 that is 0.1 to 0.5 us faster, and later up to 40% slower. It
// doubles the code, so it is for aligned 16-bit data.
//
// Past that, a medium row gets 32 lanes in place of a block, since an H200 starts only one block in
// 1.2 ns: 4,096 rows of 264 take 3.2 us, not 5.6. That needs kMaySpread too, and one more copy of
// the code.
//
// make(lanes, depth) gives the kernel. Without kMayBeShort, the caller has no short rows.
template <bool kMaySpread, bool kMayBeMedium = true, bool kMayBeShort = true, class Make>
void launch_teams(int64_t rows, int64_t items, double fills, Context& context, Make make) {
  const bool is_short = items <= kShortItems;
  const int team = is_short ? kShortTeam : threads_for(ceil_div(items, 4), kRowThreads);
  const auto run = [&](auto lanes, auto depth) {
    const auto kernel = make(lanes, depth);
    device::launch(kernel, ceil_div(rows, kernel.kThreads / lanes),
                   kernel.kBlock ? team * 4 / depth : kernel.kThreads, context);
  };
  const auto run_at = [&](auto depth) {
    if constexpr (kMayBeShort) {
      if (is_short) return run(Int<kShortTeam * 4 / decltype(depth)::value>{}, depth);
    }
    run(Int<kRowThreads>{}, depth);
  };
  if constexpr (kMaySpread) {
    const double room = fills * sm_count(context) * kRowThreads;
    if (2 * team <= kRowThreads && rows <= room / (2 * team)) return run_at(Int<2>{});
    if constexpr (kMayBeMedium && kMediumTeam <= device::kWarp) {
      if (!is_short && items <= kMediumItems) return run(Int<kMediumTeam>{}, Int<4>{});
    }
  }
  run_at(Int<4>{});
}

template <bool kMaySpread, bool kMayBeMedium = true, bool kMayBeShort = true, class Source,
          class Sink>
void launch_row_pass(const Source& source, const Sink& sink, int64_t rows, int64_t items,
                     double fills, Context& context) {
  launch_teams<kMaySpread, kMayBeMedium, kMayBeShort>(
      rows, items, fills, context, [&](auto lanes, auto depth) {
        return RowPass<Source, Sink, lanes, depth>{{}, source, sink, rows, items};
      });
}

}  // namespace llm_kernels
