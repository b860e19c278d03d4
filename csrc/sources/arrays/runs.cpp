#include "sources/arrays/runs.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include "os/compiler.h"

namespace fastloader::read {

Runs runs_of(const std::int64_t* positions, std::size_t count) {
  Runs runs;
  for (std::size_t first = 0, end = 0; first < count; first = end) {
    end = first + 1;
    const std::int64_t step = end < count ? positions[end] - positions[first] : 1;
    while (end < count && positions[end] - positions[end - 1] == step) ++end;
    runs.push_back({static_cast<std::int64_t>(first), static_cast<std::int64_t>(end - first),
                    positions[first], step});
  }
  return runs;
}

void compose(const Run& outer, const Runs& inner, Runs& into) {
  for (std::int64_t done = 0, count = 0; done < outer.count; done += count) {
    const std::int64_t at = outer.first + done * outer.step;
    const auto next = std::partition_point(
        inner.begin(), inner.end(), [at](const Run& run) { return run.to + run.count <= at; });
    const bool is_inside = next != inner.end() && next->to <= at;
    std::int64_t distance = 0;  // To the end of this run or gap, or 0 if it has none.
    if (outer.step > 0 && next != inner.end()) {
      distance = next->to + (is_inside ? next->count : 0) - at;
    } else if (outer.step < 0 && (is_inside || next != inner.begin())) {
      distance = at + 1 - (is_inside ? next->to : next[-1].to + next[-1].count);
    }
    count = outer.count - done;
    if (distance > 0) count = std::min(count, (distance - 1) / std::abs(outer.step) + 1);
    if (!is_inside) continue;
    into.push_back({outer.to + done, count, next->first + (at - next->to) * next->step,
                    count > 1 ? outer.step * next->step : 1});
  }
}

void check_runs(const Runs& runs, std::int64_t length) {
  std::int64_t end = 0, reach = 0, last = 0;
  for (const Run& run : runs) {
    if (run.to < end || run.count < 1 || os::sum_overflows(run.to, run.count, &end) ||
        os::product_overflows(run.count - 1, run.step, &reach) ||
        os::sum_overflows(run.first, reach, &last) || std::min(run.first, last) < 0 ||
        std::max(run.first, last) >= length) {
      throw std::out_of_range("an index is out of range");
    }
  }
}

}  // namespace fastloader::read
