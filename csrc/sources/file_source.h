#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/operation.h"
#include "pool/batch_source.h"
#include "storage/read_batch.h"

namespace fastloader::read {

// A file for each sample: `header`, then the value. Any other file is a ReadError.
class FileSource final : public BatchSource {
 public:
  FileSource(std::shared_ptr<Storage> storage, std::vector<std::string> names, std::string header,
             Chain chain, std::shared_ptr<Counters> counters)
      : storage_(std::move(storage)),
        names_(std::move(names)),
        header_(std::move(header)),
        chain_(std::move(chain)),
        counters_(std::move(counters)) {}

  std::vector<std::size_t> field_bytes() const override { return {chain_.output_bytes()}; }
  void fill(const BatchRequest& request) override;

 private:
  std::shared_ptr<Storage> storage_;
  std::vector<std::string> names_;
  std::string header_;
  Chain chain_;
  std::shared_ptr<Counters> counters_;
};

}  // namespace fastloader::read
