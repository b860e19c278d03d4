#include "sources/arrays/derived_maps.h"

#include <algorithm>
#include "os/compiler.h"

namespace fastloader::read {
namespace {

class MemberMap final : public ChunkMap {
 public:
  MemberMap(std::shared_ptr<ChunkMap> whole, Layout layout, std::optional<Conversion> conversion)
      : ChunkMap(*whole, std::move(layout)), whole_(std::move(whole)) {
    if (conversion) converter_.emplace(this->layout().element, *conversion, Integers{});
  }

  const Converter* converter() const override { return converter_ ? &*converter_ : nullptr; }
  const SparseParts* sparse() const override { return whole_->sparse(); }
  const std::byte* memory() const override { return whole_->memory(); }
  std::string main_file() const override { return whole_->main_file(); }
  std::string chunk_file(std::uint64_t chunk) const override { return whole_->chunk_file(chunk); }
  Lookup begin() const override { return whole_->begin(); }
  Stored identify(std::uint64_t chunk, Lookup& lookup) const override {
    return whole_->identify(chunk, lookup);
  }
  void locate(std::uint64_t chunk, Stored& stored, ChunkCache& cache,
              Counters& counters) const override {
    whole_->locate(chunk, stored, cache, counters);
  }

 private:
  using Integers = std::vector<std::int64_t>;

  std::shared_ptr<ChunkMap> whole_;
  std::optional<Converter> converter_;
};

class SparseMap final : public ChunkMap {
 public:
  SparseMap(Layout layout, SparseParts parts)
      : ChunkMap(std::move(layout), nullptr), parts_(std::move(parts)) {
    in_place_ = true;
  }

  const SparseParts* sparse() const override { return &parts_; }
  Lookup begin() const override { return parts_.values->begin(); }
  Stored identify(std::uint64_t, Lookup&) const override { return {}; }

 private:
  SparseParts parts_;
};

}  // namespace

std::shared_ptr<ChunkMap> member_map(std::shared_ptr<ChunkMap> whole, std::size_t offset,
                                     Element element, const std::vector<std::int64_t>& inner_shape,
                                     std::optional<Conversion> conversion) {
  Layout layout = whole->layout();
  const std::size_t record_bytes = layout.element.size_bytes, rank = layout.shape.size();
  std::size_t size_bytes = element.size_bytes;
  bool fits = !whole->converter() && rank + inner_shape.size() <= kMaxRank;
  for (auto length = inner_shape.rbegin(); length != inner_shape.rend(); ++length) {
    layout.shape.insert(layout.shape.begin() + rank, *length);
    layout.chunk_shape.insert(layout.chunk_shape.begin() + rank, *length);
    layout.strides.insert(layout.strides.begin() + rank, static_cast<std::int64_t>(size_bytes));
    fits &= *length > 0 && !os::product_overflows(size_bytes, *length, &size_bytes);
  }
  if (!fits || size_bytes > record_bytes || offset > record_bytes - size_bytes) {
    throw std::invalid_argument("the member does not lie inside an element");
  }
  layout.header_bytes += offset;
  layout.element = element;
  layout.fill = layout.fill.substr(offset, element.size_bytes);
  return std::make_shared<MemberMap>(std::move(whole), std::move(layout), std::move(conversion));
}

std::shared_ptr<ChunkMap> sparse_map(Layout layout, SparseParts parts, std::size_t start_count) {
  const std::int64_t* end = parts.starts + start_count;
  bool fits = layout.shape.size() == 2 && layout.shape == layout.chunk_shape &&
              static_cast<std::int64_t>(start_count) == layout.shape[0] + 1 &&
              parts.starts[0] >= 0 && std::is_sorted(parts.starts, end);
  for (const auto& entries : {parts.values, parts.columns}) {
    fits = fits && entries->layout().shape.size() == 1 && end[-1] <= entries->layout().shape[0];
  }
  if (!fits) throw std::invalid_argument("the parts of a sparse matrix do not agree");
  return std::make_shared<SparseMap>(std::move(layout), std::move(parts));
}

}  // namespace fastloader::read
