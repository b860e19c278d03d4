// Tells reading in order from reading at random, so that a cache may grow for the first alone.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace fastloader::read {

// One array's. All its state is a hint, so any interleaving of threads will do.
class OrderWatch {
 public:
  enum class Order {
    kNone,
    kAlongRows,  // Each read takes the same part of a later row.
    kSweeping,   // The rows rise, and the reads move about on the other axes.
  };

  // A read of `count` rows from `row` on. `across` stands for where it starts on the other axes.
  Order note(std::int64_t row, std::int64_t count, std::uint64_t across);

 private:
  // A sample may read an array this many times, as for its input and its targets.
  static constexpr std::size_t kLongestLag = 4;

  std::array<std::atomic<std::int64_t>, 2 * kLongestLag> rows_{};  // The latest first. From 1.
  std::atomic<std::uint64_t> across_{0};
  std::atomic<int> score_{0}, sweeping_for_{0};
};

}  // namespace fastloader::read
