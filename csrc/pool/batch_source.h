#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "pool/worker_draws.h"

namespace fastloader {

namespace read {
class BatchFiles;
}

// What a field of varying size holds for each sample: where the arena has its bytes.
struct VaryingValue {
  std::uint64_t block, offset, size_bytes;
};

// Room that goes to the consumer with the batch. Threads may share one.
class Arena {
 public:
  virtual ~Arena() = default;
  // Writes a VaryingValue to `field`, and returns the room that it stands for.
  virtual std::byte* allocate(std::size_t size_bytes, std::byte* field) = 0;
};

struct BatchRequest {
  std::vector<std::int64_t> indices;
  std::uint64_t pass_seed = 0;
  // A buffer for each field, of indices.size() samples end to end, holding stale bytes.
  std::vector<std::byte*> outputs;
  // When this turns true, nobody wants the batch and fill() may return with it unfinished.
  const std::atomic<bool>* cancelled = nullptr;
  Arena* arena = nullptr;
  WorkerDraws* draws = nullptr;
  std::size_t place = 0;                // Of its first sample, if it is a slice of a batch.
  std::int64_t position = 0;            // Of the batch, in its pass.
  const std::size_t* places = nullptr;  // Of each sample in the batch, if they are not adjacent.
  read::BatchFiles* files = nullptr;

  std::size_t place_of(std::size_t sample) const {
    return places ? places[sample] : place + sample;
  }

  BatchRequest slice(std::size_t first, std::size_t end,
                     const std::vector<std::size_t>& field_bytes) const {
    BatchRequest part{{indices.begin() + first, indices.begin() + end},
                      pass_seed,
                      outputs,
                      cancelled,
                      arena,
                      draws,
                      place + first,
                      position,
                      places ? places + first : nullptr,
                      files};
    for (std::size_t field = 0; field < field_bytes.size(); ++field) {
      part.outputs.at(field) += first * field_bytes[field];
    }
    return part;
  }
};

inline void check_index(std::int64_t index, std::int64_t length) {
  if (index < 0 || index >= length) {
    throw std::out_of_range("index " + std::to_string(index) + " is out of range for " +
                            std::to_string(length) + " samples");
  }
}

// What the native lane needs of a dataset: samples made of fields of fixed size.
class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // The size of each field of one sample.
  virtual std::vector<std::size_t> field_bytes() const = 0;

  // Called by several threads at once, without the GIL. If it throws, the loader fetches the
  // batch again through Python, which raises the error that the user sees; or
  // else the loader reports what was thrown.
  virtual void fill(const BatchRequest& request) = 0;

  // The path of the file that is opened for this sample alone, or else nothing.
  virtual std::string file_of(std::int64_t /*index*/) const { return {}; }

  // The most samples that a thread should take at once of a batch that threads share.
  virtual std::size_t longest_slice() const { return ~std::size_t{0}; }

  // After fill() has thrown, and the generators are back where they were: draws what Python would
  // before it met the error, which it may throw again.
  virtual void draw_until_failure(const BatchRequest& /*request*/) {}
};

}  // namespace fastloader
