// What the sources of arrays do alike for each field.
#pragma once

#include <algorithm>
#include <vector>

#include "cache/read_ahead.h"
#include "ops/operation.h"
#include "pool/batch_source.h"

namespace fastloader::read {

// `gather(into)` writes the field of all samples at once, so that each chunk is visited once. It
// does the first `done` operations itself.
template <class Gather>
void gather_and_run(const Chain& chain, std::size_t done, const BatchRequest& request,
                    std::size_t field, Gather&& gather) {
  std::byte* const output = request.outputs.at(field);
  if (done == chain.size()) return gather(output);
  const std::size_t count = request.indices.size();
  const std::size_t size_bytes = chain[done].input_bytes();
  ReadBatch room(nullptr);
  std::byte* const gathered = room.scratch(count * size_bytes);
  gather(gathered);
  for (std::size_t at = 0; at < count && !is_set(request.cancelled); ++at) {
    chain.run({gathered + at * size_bytes, size_bytes},
              draw_of(request.pass_seed, request.indices[at]), output + at * chain.output_bytes(),
              done);
  }
}

// Those that `chunks_of(field)` gives for each field, together.
template <class Fields, class ChunksOf>
std::vector<Upcoming> by_first_use(const Fields& fields, ChunksOf&& chunks_of) {
  std::vector<Upcoming> chunks;
  for (const auto& field : fields) {
    for (Upcoming& chunk : chunks_of(field)) chunks.push_back(std::move(chunk));
  }
  std::stable_sort(chunks.begin(), chunks.end(), [](const Upcoming& a, const Upcoming& b) {
    return a.first_sample < b.first_sample;
  });
  return chunks;
}

}  // namespace fastloader::read
