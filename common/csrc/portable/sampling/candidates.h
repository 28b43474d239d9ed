// The tokens of a row that may be drawn, in two forms: a shortlist, or chunks that each pass reads
// again. Both give the same results, since ranks are distinct and masses are integers.
#pragma once

#include "portable/sampling/chunks.h"
#include "portable/sampling/noise.h"

namespace llm_kernels::sampling {

constexpr int kIdBits = ceil_log2(kMaxVocabulary), kLastId = kMaxVocabulary - 1;

// What is known of a row once its summaries have been read.
struct Row {
  Logits logits;
  Philox philox;
  Softmax softmax;
  float floor;           // the least logit of a candidate
  float min_log_weight;  // by min-p

  DEVICE float score(Token token, uint32_t word) const {
    const float z = softmax.log_weight(token.logit);
    return z >= min_log_weight ? score_of(z, word) : -kInfinity;
  }
};

// The best of the scores that a thread has seen; of equals, the one with the lowest id.
class Leader {
 public:
  // The winner's tag is returned with its id.
  static constexpr int kTagBits = 32 - kIdBits;

  struct Winner {
    int32_t id, tag;
  };

  DEVICE void offer(float score, int32_t id, uint32_t tag = 0) {
    best_ =
        max(best_, uint64_t{order_of(score)} << 32 | (uint32_t(kLastId - id) << kTagBits | tag));
  }

  DEVICE float warp_score_or(float least) const {
    return from_order(device::warp_max(max(order_of(least), uint32_t(best_ >> 32))));
  }

  DEVICE Winner winner(Team& team) const {
    const uint32_t word = uint32_t(team.max(best_));
    return {kLastId - int32_t(word >> kTagBits), int32_t(word % (1 << kTagBits))};
  }

 private:
  uint64_t best_ = 0;
};

// A token for each chunk, which ranks among these as the chunk's best does.
struct ChunkMaxima {
  const Row& row;
  const Chunks& chunks;

  static DEVICE Token token_of(int32_t index, Summary chunk) { return {chunk.max, index * kChunk}; }

  template <class Visit>
  DEVICE void for_each(float, Visit visit) const {
    chunks.for_each([&](int32_t index, Summary chunk) {
      if (chunk.max >= row.floor) visit(token_of(index, chunk));
    });
  }
};

// The candidates in a list of chunks. Adjacent threads take adjacent octets of it.
struct ListedChunks {
  static constexpr int kChunkOctets = kChunk / Octet::kTokens;

  const Row& row;
  const uint16_t* chunks;
  int32_t count;

  DEVICE int32_t octets() const { return count * kChunkOctets; }

  // Past the last octet, a token that is in no row.
  DEVICE int32_t first_token(uint32_t octet) const {
    if (octet >= uint32_t(octets())) return kMaxVocabulary;
    return chunks[octet / kChunkOctets] * kChunk + octet % kChunkOctets * Octet::kTokens;
  }

  template <class Visit>
  DEVICE void for_each(float least, Visit visit) const {
    least = device::fmax(least, row.floor);
    for_octets([&](int32_t first, const float (&logits)[Octet::kTokens]) {
#pragma unroll
      for (int i = 0; i < Octet::kTokens; ++i) {
        if (logits[i] >= least) visit(Token{logits[i], first + i});
      }
    });
  }

  // The token with the best score of those that `cut` keeps, which is known to reach `bar`. Only
  // the few tokens whose bound reaches the warp's best so far get their exact score.
  DEVICE Token draw(Team& team, Cut cut, float bar) const {
    const float least = device::fmax(cut.logit, row.floor);
    Leader leader;
    for_octets([&](int32_t first, const float (&logits)[Octet::kTokens]) INLINED {
      uint32_t words[Octet::kTokens], passed = 0;
      row.philox.octet(first, words);
#pragma unroll
      for (int i = 0; i < Octet::kTokens; ++i) {
        const float below_max = row.softmax.below_max(logits[i]);
        const float bound = score_bound(below_max, row.softmax.scale, words[i]);
        if (logits[i] >= least && bound >= bar) passed |= 1 << i;
      }
      for (; passed; passed &= passed - 1) {
        const int chosen = device::first_lane(passed);
        Token token{logits[0], first + chosen};
        uint32_t word = words[0];
#pragma unroll
        for (int i = 1; i < Octet::kTokens; ++i) {
          token.logit = device::select(i == chosen, logits[i], token.logit);
          word = device::select(i == chosen, words[i], word);
        }
        if (cut.keeps(token)) leader.offer(row.score(token, word), token.id);
      }
      bar = leader.warp_score_or(bar);
    });
    const int32_t id = leader.winner(team).id;
    return {row.logits[id], id};
  }

 private:
  // A warp's lanes make the same number of visits. Each overlaps the load for the next.
  template <class Visit>
  DEVICE void for_octets(Visit visit) const {
    Octet next[1] = {};
    int32_t next_first = 0;
#pragma unroll 1
    for (int start = warp() * device::kWarp - kTeamThreads; start < octets();
         start += kTeamThreads) {
      const int32_t first = next_first;
      float logits[Octet::kTokens];
      row.logits.widen(next[0], logits);
      next_first = first_token(start + kTeamThreads + lane());
      row.logits.load(next, [&](int) { return next_first; });
      if (start >= 0) visit(first, logits);
    }
  }
};

// Candidates in shared memory, with their scores. Thread i fills and visits entries i, i + threads
// and so on.
struct Shortlist {
  // For one row of 151,936 on an H200, top-p takes 8 us with 500 entries and 80 with no shortlist.
  static constexpr int kCapacity = device::kSharedBytes > 64 * 1024 ? 4096 : 2048;
  static_assert(kCapacity <= 1 << Leader::kTagBits);
  // So few can be ranked by comparing all pairs.
  static constexpr int kRankLanes = 4, kMaxRanked = kTeamThreads / kRankLanes;

  struct Shared {
    Token tokens[kCapacity];
    float scores[kCapacity];
    Mass masses[kMaxRanked], top_k_mass;
    int32_t found;  // by list_ids(); starts at 0
  };

  const Row& row;
  Shared& shared;
  int32_t count = 0;
  uint32_t own_units = 0;

  DEVICE bool overflowed() const { return count > kCapacity; }

  // An exchange must come between this and gather().
  DEVICE void empty() const {
    if (device::thread() == 0) shared.found = 0;
  }

  // A chunk with a single candidate need not be read.
  DEVICE void gather(const Chunks& chunks, const ChunkList& list) {
    count = list.single_count + list.count;  // each chunk has a candidate
    if (overflowed()) return;
    const ListedChunks others{row, list.indices, list.count};
    row.logits.with_fixed_type([&](const Logits& logits)
                                   INLINED { list_ids(others, logits, list.single_count); });
    device::barrier();
    count = list.single_count + shared.found;
    if (overflowed()) return;
    own_units = 0;
    for_entries([&](int i) {
      const Token token = i < list.single_count
                              ? chunks.best_token(list.singles[i])
                              : Token{row.logits[shared.tokens[i].id], shared.tokens[i].id};
      const Mass mass = mass_of(row.softmax.weight(token.logit));
      shared.tokens[i] = token;
      shared.scores[i] = row.score(token, row.philox.word(token.id));
      if (i < kMaxRanked) shared.masses[i] = mass;
      own_units += uint32_t(mass >> kUnitShift);
    });
  }

  // A close lower bound on the entries' mass, which takes only 32 bits to sum.
  DEVICE Mass least_mass(Team& team) const { return Mass{team.sum(own_units)} << kUnitShift; }

  template <class Visit>
  DEVICE void for_each(float, Visit visit) const {
    for_entries([&](int i) { visit(shared.tokens[i]); });
  }

  DEVICE Token draw(Team& team, Cut cut, float) const {
    Leader leader;
    for_entries([&](int i) {
      const Token token = shared.tokens[i];
      if (cut.keeps(token)) leader.offer(shared.scores[i], token.id, i);
    });
    return shared.tokens[leader.winner(team).tag];
  }

 private:
  static constexpr int kUnitShift = 21;
  static_assert(kCapacity * kMassScale / (1 << kUnitShift) <= 0x1p31f);

  template <class Visit>
  DEVICE void for_entries(Visit visit) const {
#pragma unroll 1
    for (int i = device::thread(); i < count; i += kTeamThreads) visit(i);
  }

  // A thread loads four octets at once, and notes their candidates in the bits of a word.
  DEVICE void list_ids(const ListedChunks& source, const Logits& logits,
                       int32_t first_place) const {
    constexpr int kBatch = 32 / Octet::kTokens;
#pragma unroll 1
    for (int start = warp() * kBatch * device::kWarp; start < source.octets();
         start += kBatch * kTeamThreads) {
      const auto first = [&](int n) {
        return source.first_token(start + n * device::kWarp + lane());
      };
      Octet octets[kBatch];
      logits.load(octets, first);
      uint32_t passed = 0;
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        float values[Octet::kTokens];
        logits.widen(octets[n], values);
#pragma unroll
        for (int i = 0; i < Octet::kTokens; ++i) {
          if (values[i] >= row.floor) passed |= 1u << (n * Octet::kTokens + i);
        }
      }
      int32_t place =
          first_place + device::fetch_add_shared(shared.found, device::count_lanes(passed));
#pragma unroll 1
      for (; passed && place < kCapacity; passed &= passed - 1) {
        const uint32_t bit = device::first_lane(passed);
        shared.tokens[place++].id = first(bit / Octet::kTokens) + bit % Octet::kTokens;
      }
      if (device::ballot(passed != 0)) return;  // the list has overflowed
    }
  }
};

}  // namespace llm_kernels::sampling
