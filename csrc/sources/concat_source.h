#pragma once

#include <memory>
#include <vector>

#include "pool/batch_source.h"

namespace fastloader::read {

// Sources with the same fields, end to end.
class ConcatSource final : public BatchSource {
 public:
  ConcatSource(std::vector<std::shared_ptr<BatchSource>> sources, std::vector<std::int64_t> ends);

  std::vector<std::size_t> field_bytes() const override { return field_bytes_; }
  std::string file_of(std::int64_t index) const override;
  void fill(const BatchRequest& request) override;

 private:
  std::vector<std::shared_ptr<BatchSource>> sources_;
  std::vector<std::int64_t> ends_;
  std::vector<std::size_t> field_bytes_;
};

}  // namespace fastloader::read
