// Records for the native lane.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pool/batch_source.h"
#include "records/record_reader.h"

namespace fastloader::records {

struct Field {
  // As stored, after the window is cut. A batch with any other value fails.
  std::string dtype;
  std::vector<std::int64_t> shape;
  read::Converter converter;
};

class RecordSource : public BatchSource {
 public:
  RecordSource(std::shared_ptr<const RecordReader> reader, std::vector<Field> fields)
      : reader_(std::move(reader)), fields_(std::move(fields)) {}

  std::vector<std::size_t> field_bytes() const override;
  void fill(const BatchRequest& request) override;

 private:
  std::shared_ptr<const RecordReader> reader_;
  std::vector<Field> fields_;
};

}  // namespace fastloader::records
