// torch.randperm's result, a few places at a time.
//
// It is a Fisher-Yates shuffle from the front, driven by MT19937, so each step settles one place
// for good. randomness/shuffle.py checks that against the installed torch before it relies on it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <random>
#include <vector>

namespace fastloader {

class Permutation {
 public:
  Permutation(std::uint32_t size, std::uint64_t seed)
      : size_(size),
        random_(static_cast<std::uint32_t>(seed)),
        moves_(static_cast<std::uint32_t*>(std::calloc(size, sizeof(std::uint32_t))), std::free) {
    if (!moves_ && size > 0) throw std::bad_alloc();
  }

  // The first of every `step` places. Fewer than `count` only at the end.
  std::vector<std::uint32_t> take(std::uint32_t count, std::uint32_t step) {
    std::vector<std::uint32_t> settled;
    settled.reserve(std::min(count, size_ - next_));
    while (settled.size() < count && next_ < size_) {
      settled.push_back(settle_next());
      for (std::uint32_t passed = 1; passed < step && next_ < size_; ++passed) settle_next();
    }
    return settled;
  }

 private:
  std::uint32_t settle_next() {
    const std::uint32_t other = next_ + static_cast<std::uint32_t>(random_()) % (size_ - next_);
    const std::uint32_t value = at(other);
    moves_.get()[other] = at(next_++) ^ other;
    return value;
  }

  std::uint32_t at(std::uint32_t place) const { return moves_.get()[place] ^ place; }

  std::uint32_t size_, next_ = 0;
  std::mt19937 random_;
  // Each value XOR its place, so that untouched pages of zeros are the identity and cost nothing.
  std::unique_ptr<std::uint32_t, decltype(&std::free)> moves_;
};

}  // namespace fastloader
