// Which positions of an axis are picked, and in what order. Slices and lists both come down to it.
#pragma once

#include <cstdint>
#include <vector>

namespace fastloader::read {

// Places `to`, `to + 1`, ... get the positions `first`, `first + step`, ... The step has any sign.
struct Run {
  std::int64_t to, count, first, step;

  std::int64_t last() const { return first + (count - 1) * step; }
};

using Runs = std::vector<Run>;        // In the order of `to`. None is empty, and there may be gaps.
using Selection = std::vector<Runs>;  // For each axis.

inline std::int64_t end_of(const Runs& runs) {
  return runs.empty() ? 0 : runs.back().to + runs.back().count;
}

Runs runs_of(const std::int64_t* positions, std::size_t count);

// Appends `inner[outer]`: for each place of `outer`, what `inner` has at that position, if any.
void compose(const Run& outer, const Runs& inner, Runs& into);

// Throws std::out_of_range unless the runs are in order and every position is below `length`.
void check_runs(const Runs& runs, std::int64_t length);

}  // namespace fastloader::read
