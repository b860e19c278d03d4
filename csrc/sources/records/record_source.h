// Records for the native lane.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pool/batch_source.h"
#include "sources/records/record_reader.h"

namespace fastloader::read {

struct RecordField {
  // As stored, after the window is cut. A batch with any other value fails.
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::optional<Chain> chain;  // None for bytes of any size, which go to the arena as they are.

  std::size_t output_bytes() const { return chain ? chain->output_bytes() : sizeof(VaryingValue); }
};

class RecordSource : public BatchSource {
 public:
  RecordSource(std::shared_ptr<const RecordReader> reader, std::vector<RecordField> fields)
      : reader_(std::move(reader)), fields_(std::move(fields)) {}

  std::vector<std::size_t> field_bytes() const override;
  void fill(const BatchRequest& request) override;

 private:
  std::shared_ptr<const RecordReader> reader_;
  std::vector<RecordField> fields_;
};

}  // namespace fastloader::read
