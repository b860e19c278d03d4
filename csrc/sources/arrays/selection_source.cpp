#include "sources/arrays/selection_source.h"

#include "sources/arrays/array_fields.h"

namespace fastloader::read {

SelectionSource::SelectionSource(std::vector<Field> fields, std::shared_ptr<SamplePlaces> places,
                                 std::shared_ptr<Counters> counters)
    : fields_(std::move(fields)), places_(std::move(places)), counters_(std::move(counters)) {
  for (const Field& field : fields_) {
    if (select(field, {}).selection_bytes() != field.chain.input_bytes()) {
      throw std::invalid_argument("an operation does not take what its array gives");
    }
  }
}

std::vector<std::size_t> SelectionSource::field_bytes() const {
  std::vector<std::size_t> sizes;
  for (const Field& field : fields_) sizes.push_back(field.chain.output_bytes());
  return sizes;
}

TiledArray::Request SelectionSource::select(const Field& field, const BatchRequest& request) const {
  TiledArray::Request selections(*field.array, places_->extents(field.number));
  Selection selection;
  for (std::size_t i = 0; i < request.indices.size(); ++i) {
    places_->select(field.number, request.indices[i], draw_of_turn(request, i), selection);
    selections.add(selection);
  }
  return selections;
}

void SelectionSource::fill(const BatchRequest& request) {
  for (std::size_t i = 0; i < fields_.size(); ++i) {
    gather_and_run(fields_[i].chain, 0, request, i, [&](std::byte* into) {
      select(fields_[i], request).read(into, *counters_, request.cancelled);
    });
  }
}

std::vector<Upcoming> SelectionSource::upcoming(const std::vector<std::int64_t>& indices) const {
  if (places_->is_random()) return {};
  BatchRequest request;
  request.indices = indices;
  return by_first_use(
      fields_, [&](const Field& field) { return select(field, request).upcoming(counters_); });
}

}  // namespace fastloader::read
