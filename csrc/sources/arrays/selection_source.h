#pragma once

#include <memory>
#include <vector>

#include "ops/operation.h"
#include "pool/batch_source.h"
#include "sources/arrays/sample_places.h"
#include "sources/arrays/tiled_array.h"

namespace fastloader::read {

// Sample i is a selection of each array: for all that is more than the one box of ArraySource.
class SelectionSource final : public BatchSource, public ChunkUser {
 public:
  struct Field {
    std::shared_ptr<TiledArray> array;
    std::size_t number;  // In the SamplePlaces.
    Chain chain;
  };

  SelectionSource(std::vector<Field> fields, std::shared_ptr<SamplePlaces> places,
                  std::shared_ptr<Counters> counters);

  std::vector<std::size_t> field_bytes() const override;
  void fill(const BatchRequest& request) override;

 private:
  // None for random windows, which depend on the batch that a sample will be in.
  std::vector<Upcoming> upcoming(const std::vector<std::int64_t>& indices) const override;
  TiledArray::Request select(const Field& field, const BatchRequest& request) const;

  std::vector<Field> fields_;
  std::shared_ptr<SamplePlaces> places_;
  std::shared_ptr<Counters> counters_;
};

// A random number of its own for each turn that a sample has in a pass.
inline std::uint64_t draw_of_turn(const BatchRequest& request, std::size_t sample) {
  const std::uint64_t turn = mix(request.position, request.place_of(sample));
  return mix(draw_of(request.pass_seed, request.indices[sample]), turn);
}

}  // namespace fastloader::read
