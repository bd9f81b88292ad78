// How a use raises an expert's score, and which miss is placed first: rules 1 and 2 of stoker/kernels/placement.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <tuple>

namespace stoker {

struct ScoreTables {
  const int32_t *gain, *lift;
  int gains, lifts;

  int64_t raised(int64_t old, int64_t now, int uses) const {
    const int64_t fresh = now + gain[std::min(uses, gains - 1)];
    return std::max(old, fresh) + lift[std::min<int64_t>(std::abs(old - fresh), lifts - 1)];
  }
};

// Sorts missing experts, given each expert's number of tokens and its score.
template <class Iterator>
void rank_misses(Iterator first, Iterator end, const int* tokens, const int64_t* scores) {
  constexpr int kMaxRankedTokens = 127;  // MAX_RANKED_TOKENS in stoker/kernels/placement.py
  const auto rank = [&](int expert) {
    return std::tuple(std::min(tokens[expert], kMaxRankedTokens), scores[expert], -expert);
  };
  std::sort(first, end, [&](int a, int b) { return rank(a) > rank(b); });
}

}  // namespace stoker
