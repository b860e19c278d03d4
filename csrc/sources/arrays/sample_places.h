// Where sample i is in each of a dataset's arrays: its time, its steps and its random window.
#pragma once

#include <vector>

#include "sources/arrays/runs.h"

namespace fastloader::read {

// Immutable.
class SamplePlaces {
 public:
  // Its samples are at the rows `first_time`, `first_time + stride`, ...
  struct Episode {
    std::int64_t first_row, end_row, first_time, count;
  };
  struct Field {
    // Before the random window. On axis 0 they count from the sample's time, and on the other
    // axes of the grid from its corner.
    Selection runs;
    bool is_cropped;
  };

  // `counts` is that of the grid's axes after the first. `strides` has one for the first too.
  SamplePlaces(std::vector<Episode> episodes, std::vector<std::int64_t> counts,
               std::vector<std::int64_t> strides, std::vector<Field> fields,
               std::vector<std::int64_t> random_window);

  bool is_random() const { return !random_window_.empty(); }
  std::vector<std::int64_t> extents(std::size_t field) const;

  // Rows outside the sample's episode become the nearest one inside.
  void select(std::size_t field, std::int64_t index, std::uint64_t draw, Selection& into) const;

 private:
  std::vector<Episode> episodes_;
  std::vector<std::int64_t> ends_;  // Of each episode, in times.
  std::vector<std::int64_t> counts_, strides_;
  std::vector<Field> fields_;
  std::vector<std::int64_t> random_window_;
  std::int64_t length_ = 0;
};

}  // namespace fastloader::read
