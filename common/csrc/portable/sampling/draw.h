// How a block draws from a row: it narrows the candidates by the summaries, and then filters them.
#pragma once

#include <cfloat>

#include "portable/sampling/select.h"

namespace llm_kernels::sampling {

struct Drawn {
  Token token;
  Mass mass;  // of the kept tokens, if a logprob needs it
};

class RowDraw {
 public:
  DEVICE RowDraw(Shortlist::Shared& shared, Team& team, const Chunks& chunks, const Logits& logits,
                 const Philox& philox, const Settings& settings, const Softmax& softmax)
      : shared_(shared),
        team_(team),
        chunks_(chunks),
        settings_(settings),
        row_{logits, philox, softmax, -FLT_MAX, -kInfinity} {}

  DEVICE Drawn operator()() {
    const Method method = settings_.method;
    if (method == Method::greedy) {
      return {{row_.softmax.max, chunks_.first_at(row_.softmax.max)}, mass_of(1)};
    }
    if (method == Method::unfiltered) return {draw_unfiltered(), 0};

    if (settings_.min_p > 0) row_.min_log_weight = device::log(device::fmin(settings_.min_p, 1));
    // Top-p after top-k weighs the tokens that min-p drops, too.
    const float least = method == Method::top_k && has_top_p() ? -kInfinity : row_.min_log_weight;
    constexpr float kRounding = 0.01f;
    const float reach = (kRounding - device::fmax(least, kMinLogWeight)) * settings_.temperature;

    // A first try at a shortlist, the cheapest for each method. Few rows need a second.
    Shortlist shortlist{row_, shared_};
    ChunkList list;
#pragma unroll 1
    for (bool first = true, may_fit = true;; first = false) {
      bool guessed = false;
      list = method == Method::top_p ? list_for_top_p(reach, first, guessed)
                                     : list_for_top_k(reach, first);
      if (may_fit) shortlist.gather(chunks_, list);
      if (!shortlist.overflowed() && (!guessed || shortlist.least_mass(team_) >= wanted_)) {
        return shortlist.count <= Shortlist::kMaxRanked ? draw_ranked(shortlist)
                                                        : filter_and_draw(shortlist);
      }
      const bool may_improve =
          method == Method::top_p || (method == Method::top_k && settings_.top_k < list.count);
      if (!first || !may_improve) break;
      may_fit = !(guessed && shortlist.overflowed());  // a sure floor is lower still
      device::barrier();
      chunks_.empty_list(), shortlist.empty();
    }
    return filter_and_draw(ListedChunks{row_, list.indices, list.count});
  }

 private:
  // A token below this has no mass, and no noise makes up for the distance.
  static constexpr float kMinLogWeight = -29;
  // A try takes two passes over the candidates. Finding the cut and drawing take five to seven.
  static constexpr int kMaxRejections = 4;

  DEVICE bool has_top_p() const { return settings_.top_p < 1; }

  // Top-p keeps the tokens that have less than `wanted_` ahead of them, as the best always has.
  DEVICE void set_total(Mass total) {
    wanted_ = max<Mass>(Mass(settings_.top_p * float(total)), 1);
  }

  DEVICE void set_reach(float reach) {
    const float max = row_.softmax.max;
    row_.floor = max == kInfinity ? kInfinity : device::fmax(max - reach, -FLT_MAX);
  }

  // The best score is within -kMinNoise of the largest bound, which leaves about 17 chunks.
  DEVICE Token draw_unfiltered() const {
    const float bar = chunks_.score_bound(row_.softmax) + kMinNoise;
    const ChunkList list = chunks_.list([&](int32_t, Summary chunk) {
      return chunk.score_bound(row_.softmax) >= bar ? Part::any : Part::none;
    });
    return ListedChunks{row_, list.indices, list.count}.draw(team_, {}, bar);
  }

  // The k best chunks hold the k best tokens. A histogram finds a few more than those, unless many
  // chunks tie; so the second try selects them exactly. This serves Method::min_p too.
  DEVICE ChunkList list_for_top_k(float reach, bool first) {
    Cut cut;
    if (first) {
      if (settings_.method == Method::top_k) {
        reach = device::fmin(reach, chunks_.top_k_reach(row_.softmax, settings_.top_k));
      }
      set_reach(reach);
      cut.logit = row_.floor;
    } else {
      cut = select_kth(team_, row_, ChunkMaxima{row_, chunks_}, settings_.top_k);
      row_.floor = cut.logit;
    }
    return chunks_.list([&](int32_t index, Summary chunk) {
      return cut.keeps(ChunkMaxima::token_of(index, chunk)) ? Part::any : Part::none;
    });
  }

  // The first try guesses the floor, so the candidates must then be weighed. The second is sure.
  DEVICE ChunkList list_for_top_p(float reach, bool first, bool& guessed) {
    const float own_reach = chunks_.top_p_reach(row_.softmax, settings_, first, total_);
    set_total(total_);
    guessed = first && own_reach < reach;
    set_reach(device::fmin(reach, own_reach));
    const float least_weight = first ? row_.softmax.weight(row_.floor) : 0;
    return chunks_.list([&](int32_t, Summary chunk) {
      const bool single = chunk.rest_is_below(row_.softmax, least_weight);
      return chunk.max < row_.floor ? Part::none : single ? Part::best_token : Part::any;
    });
  }

  // Each entry learns what ranks ahead of it, and so whether it is kept.
  DEVICE Drawn draw_ranked(const Shortlist& list) {
    device::barrier();
    const Ahead ahead = rank_own_entry(list);
    const int own = device::thread() / Shortlist::kRankLanes;
    bool kept = own < list.count && device::thread() % Shortlist::kRankLanes == 0;
    if (settings_.method == Method::top_k) {
      const int last = min(settings_.top_k, list.count) - 1;
      if (has_top_p()) {
        if (kept && ahead.count == last) shared_.top_k_mass = ahead.mass + shared_.masses[own];
        device::barrier();
        set_total(shared_.top_k_mass);
      }
      kept &= ahead.count <= last;
    }
    kept = kept && ahead.mass < wanted_ && shared_.scores[own] > -kInfinity;
    Leader leader;
    if (kept) leader.offer(shared_.scores[own], shared_.tokens[own].id, own);
    const Token token = shared_.tokens[leader.winner(team_).tag];
    return {token, settings_.logprob_of_kept ? team_.sum(kept ? shared_.masses[own] : 0) : 0};
  }

  // Top-p tests the drawn token, and on failure draws among those ahead of it: scores do not depend
  // on the filters, so the first to pass is the winner. It finds its cut only for a logprob, or
  // after kMaxRejections failures.
  template <class Candidates>
  DEVICE Drawn filter_and_draw(const Candidates& candidates) {
    Cut cut;
    if (settings_.method == Method::top_k) {
      cut = select_kth(team_, row_, candidates, settings_.top_k);
      if (has_top_p()) set_total(mass_within(team_, row_, candidates, cut));
    }
#pragma unroll 1
    for (int tries = settings_.logprob_of_kept ? 0 : kMaxRejections;; --tries) {
      if (has_top_p() && tries == 0) {
        cut = cut.stricter(select(team_, row_, candidates, wanted_, [&](Token token) {
          return mass_of(row_.softmax.weight(token.logit));
        }));
      }
      const Token token = candidates.draw(team_, cut, kMinNoise);
      const bool sure = !has_top_p() || tries == 0;
      if (sure && !settings_.logprob_of_kept) return {token, 0};
      // Weighs either what was kept, or what ranks ahead of the token.
      if (!sure) cut = Cut::ahead_of(token);
      const Mass mass =
          mass_within(team_, row_, candidates, cut, sure ? row_.min_log_weight : -kInfinity);
      if (sure || mass < wanted_) return {token, mass};
    }
  }

  Shortlist::Shared& shared_;
  Team& team_;
  const Chunks& chunks_;
  const Settings& settings_;
  Row row_;
  Mass total_ = 0, wanted_ = UINT64_MAX;
};

}  // namespace llm_kernels::sampling
