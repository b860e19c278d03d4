#include "sources/concat_source.h"

#include <algorithm>
#include <map>
#include <utility>

#include "os/os.h"
#include "storage/bytes.h"

namespace fastloader::read {

ConcatSource::ConcatSource(std::vector<std::shared_ptr<BatchSource>> sources,
                           std::vector<std::int64_t> ends)
    : sources_(std::move(sources)), ends_(std::move(ends)) {
  if (sources_.empty() || sources_.size() != ends_.size()) {
    throw std::invalid_argument("each source needs its end");
  }
  field_bytes_ = sources_[0]->field_bytes();
  for (const auto& source : sources_) {
    if (source->field_bytes() != field_bytes_) throw std::invalid_argument("the fields differ");
  }
}

std::string ConcatSource::file_of(std::int64_t index) const {
  const std::size_t source = std::upper_bound(ends_.begin(), ends_.end(), index) - ends_.begin();
  if (source == sources_.size()) return {};
  return sources_[source]->file_of(index - (source ? ends_[source - 1] : 0));
}

// Each source gets all its samples at once, so that it still visits each chunk once.
void ConcatSource::fill(const BatchRequest& request) {
  std::map<std::size_t, std::vector<std::size_t>> positions_by_source;
  for (std::size_t position = 0; position < request.indices.size(); ++position) {
    const std::int64_t index = request.indices[position];
    check_index(index, ends_.back());
    positions_by_source[std::upper_bound(ends_.begin(), ends_.end(), index) - ends_.begin()]
        .push_back(position);
  }
  for (const auto& [source, positions] : positions_by_source) {
    if (is_set(request.cancelled)) return;
    BatchRequest part{{}, request.pass_seed, {}, request.cancelled, request.arena};
    std::vector<std::size_t> places;
    for (const auto position : positions) {
      part.indices.push_back(request.indices[position] - (source ? ends_[source - 1] : 0));
      places.push_back(request.place_of(position));
    }
    part.position = request.position;
    part.places = places.data();
    part.files = request.files;
    // A source writes its samples side by side, so scattered ones go by way of a buffer.
    const bool is_adjacent = positions.back() - positions.front() + 1 == positions.size();
    auto& spare = FASTLOADER_PER_THREAD(std::vector<Buffer>);
    std::vector<Buffer> buffers = std::exchange(spare, {});  // A source may be a ConcatSource.
    buffers.resize(field_bytes_.size());
    for (std::size_t field = 0; field < field_bytes_.size(); ++field) {
      const std::size_t size = field_bytes_[field];
      part.outputs.push_back(is_adjacent ? request.outputs.at(field) + positions.front() * size
                                         : buffers[field].resize(positions.size() * size));
    }
    sources_[source]->fill(part);
    for (std::size_t field = 0; field < field_bytes_.size() && !is_adjacent; ++field) {
      const std::size_t size = field_bytes_[field];
      for (std::size_t i = 0; i < positions.size() && size > 0; ++i) {
        std::memcpy(request.outputs.at(field) + positions[i] * size, part.outputs[field] + i * size,
                    size);
      }
      buffers[field].release_if_large();
    }
    spare = std::move(buffers);
  }
}

}  // namespace fastloader::read
