#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "pool/batch_source.h"

namespace fastloader::read {

// Sources of the same samples, side by side.
class ZipSource final : public BatchSource {
 public:
  // `owners` says for each field which source has it, as the next of its own.
  ZipSource(std::vector<std::shared_ptr<BatchSource>> sources, std::vector<std::size_t> owners)
      : sources_(std::move(sources)), owners_(std::move(owners)) {
    std::vector<std::size_t> taken(sources_.size());
    for (const std::size_t owner : owners_) {
      field_bytes_.push_back(sources_.at(owner)->field_bytes().at(taken.at(owner)++));
    }
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      if (taken[i] != sources_[i]->field_bytes().size()) {
        throw std::invalid_argument("a field is left out");
      }
    }
  }

  std::vector<std::size_t> field_bytes() const override { return field_bytes_; }

  std::string file_of(std::int64_t index) const override {
    for (const auto& source : sources_) {
      if (std::string path = source->file_of(index); !path.empty()) return path;
    }
    return {};
  }

  void fill(const BatchRequest& request) override {
    BatchRequest part = request;
    for (std::size_t source = 0; source < sources_.size(); ++source) {
      part.outputs.clear();
      for (std::size_t field = 0; field < owners_.size(); ++field) {
        if (owners_[field] == source) part.outputs.push_back(request.outputs.at(field));
      }
      sources_[source]->fill(part);
    }
  }

 private:
  std::vector<std::shared_ptr<BatchSource>> sources_;
  std::vector<std::size_t> owners_, field_bytes_;
};

}  // namespace fastloader::read
