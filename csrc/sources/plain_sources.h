// Sources of one field, for datasets that are no more than a list of files or an array in memory.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "pool/batch_source.h"
#include "storage/bytes.h"

namespace fastloader::read {

class MemoryRows final : public BatchSource {
 public:
  // `owner` keeps the rows alive.
  MemoryRows(const std::byte* data, std::int64_t rows, std::size_t row_bytes,
             std::shared_ptr<const void> owner)
      : data_(data), rows_(rows), row_bytes_(row_bytes), owner_(std::move(owner)) {}

  std::vector<std::size_t> field_bytes() const override { return {row_bytes_}; }
  void fill(const BatchRequest& request) override;

 private:
  const std::byte* data_;
  std::int64_t rows_;
  std::size_t row_bytes_;
  std::shared_ptr<const void> owner_;
};

// A sample is all the bytes of a local file.
class WholeFiles final : public BatchSource {
 public:
  // `owner` keeps the paths alive. Those that are relative start at `folder`.
  WholeFiles(std::string folder, std::vector<std::string_view> paths,
             std::shared_ptr<const void> owner)
      : folder_(std::move(folder)), paths_(std::move(paths)), owner_(std::move(owner)) {}

  std::vector<std::size_t> field_bytes() const override { return {sizeof(VaryingValue)}; }
  std::string file_of(std::int64_t index) const override;
  void fill(const BatchRequest& request) override;

 private:
  std::string folder_;
  std::vector<std::string_view> paths_;
  std::shared_ptr<const void> owner_;
};

}  // namespace fastloader::read
