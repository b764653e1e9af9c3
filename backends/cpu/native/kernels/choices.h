// A choice is one slot of one token, in a mixture of experts. The choices are sorted by expert, so
// that each expert's weights are read once for all of its tokens.
#pragma once

#include <numeric>
#include <vector>

#include "product.h"

namespace ferrule {

struct Choices {
  Choices(const Operand& ids, int64_t experts) : places(ids.size()), sorted(ids.size()) {
    check_indices("expert", ids, experts);
    std::vector<int32_t> next(experts + 1);
    for (int32_t expert : std::span(ids.ints(), places.size())) ++next[expert + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int64_t expert = 0; expert < experts; ++expert) {
      for (int64_t at = next[expert]; at < next[expert + 1]; at += Product::kBlockTokens)
        blocks.push_back({expert, at, std::min(Product::kBlockTokens, next[expert + 1] - at)});
    }
    for (size_t choice = 0; choice < places.size(); ++choice)
      sorted[places[choice] = next[ids.ints()[choice]]++] = choice;
  }

  // Some of the sorted choices, which are all of one expert.
  struct Block {
    int64_t expert, first, count;

    Product::Task task(int64_t panel, int worker) const {
      return {panel, first, count, worker, expert};
    }
  };

  std::vector<int32_t> places, sorted;  // Each undoes the other.
  std::vector<Block> blocks;
};

}  // namespace ferrule
