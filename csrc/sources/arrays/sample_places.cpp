#include "sources/arrays/sample_places.h"

#include <algorithm>
#include <utility>

#include "os/compiler.h"
#include "pool/batch_source.h"
#include "storage/bytes.h"

namespace fastloader::read {

SamplePlaces::SamplePlaces(std::vector<Episode> episodes, std::vector<std::int64_t> counts,
                           std::vector<std::int64_t> strides, std::vector<Field> fields,
                           std::vector<std::int64_t> random_window)
    : episodes_(std::move(episodes)),
      counts_(std::move(counts)),
      strides_(std::move(strides)),
      fields_(std::move(fields)),
      random_window_(std::move(random_window)) {
  for (const Episode& episode : episodes_) ends_.push_back(length_ += episode.count);
  bool fits = strides_.size() == counts_.size() + 1;
  for (const auto count : counts_) fits &= !os::product_overflows(length_, count, &length_);
  for (const auto& [runs, is_cropped] : fields_) {
    const std::size_t cropped_axes = is_cropped ? random_window_.size() : 0;
    fits &= runs.size() >= std::max(strides_.size(), cropped_axes);
    for (std::size_t i = 1; fits && i <= cropped_axes; ++i) {
      fits = random_window_.end()[-i] > 0 && random_window_.end()[-i] <= end_of(runs.end()[-i]);
    }
  }
  if (!fits) throw std::invalid_argument("the samples do not fit the arrays");
}

std::vector<std::int64_t> SamplePlaces::extents(std::size_t field) const {
  std::vector<std::int64_t> all;
  for (const Runs& runs : fields_.at(field).runs) all.push_back(end_of(runs));
  if (fields_[field].is_cropped) {
    std::copy_backward(random_window_.begin(), random_window_.end(), all.end());
  }
  return all;
}

void SamplePlaces::select(std::size_t field, std::int64_t index, std::uint64_t draw,
                          Selection& into) const {
  constexpr std::int64_t kFar = std::int64_t{1} << 61;
  check_index(index, length_);
  into = fields_.at(field).runs;
  for (std::size_t axis = counts_.size(); axis > 0; --axis) {
    for (Run& run : into[axis]) run.first += index % counts_[axis - 1] * strides_[axis];
    index /= counts_[axis - 1];
  }
  const auto number = std::upper_bound(ends_.begin(), ends_.end(), index) - ends_.begin();
  const auto [first_row, end_row, first_time, count] = episodes_[number];
  const std::int64_t time = first_time + (index - ends_[number] + count) * strides_[0];
  bool is_inside = true;
  for (Run& run : into[0]) {
    run.first += time;
    is_inside &=
        std::min(run.first, run.last()) >= first_row && std::max(run.first, run.last()) < end_row;
  }
  if (!is_inside) {
    const Runs clamped{{first_row - kFar, kFar, first_row, 0},
                       {first_row, end_row - first_row, first_row, 1},
                       {end_row, kFar, end_row - 1, 0}};
    for (const Run& run : std::exchange(into[0], {})) compose(run, clamped, into[0]);
  }
  for (std::size_t i = 1; fields_[field].is_cropped && i <= random_window_.size(); ++i) {
    const Runs whole = std::exchange(into.end()[-i], {});
    const std::int64_t extent = random_window_.end()[-i];
    const auto start = mix(draw, i) % static_cast<std::uint64_t>(end_of(whole) - extent + 1);
    compose({0, extent, static_cast<std::int64_t>(start), 1}, whole, into.end()[-i]);
  }
}

}  // namespace fastloader::read
