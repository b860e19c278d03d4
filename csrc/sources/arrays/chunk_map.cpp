#include "sources/arrays/chunk_map.h"

#include <algorithm>
#include "os/compiler.h"
#include "storage/versions.h"

namespace fastloader::read {
namespace {

std::uint64_t checked_product(std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  if (os::product_overflows(a, b, &product) || product >> 62) {
    throw std::invalid_argument("the array is too large");
  }
  return product;
}

class TableMap final : public ChunkMap {
 public:
  TableMap(Layout layout, std::shared_ptr<Storage> storage, std::string file, Version version,
           ChunkTable table, LibraryReader library)
      : ChunkMap(std::move(layout), std::move(storage), std::move(library)),
        file_(std::move(file)),
        version_(version),
        table_(std::move(table)) {
    if (table_.word_count / 2 != chunk_count() + 1) {
      throw std::invalid_argument("the chunk table does not match the grid");
    }
    // Far away, a small chunk is better fetched whole and kept. One that is the array is not.
    in_place_ = this->layout().stages.empty() && (!is_slow() || chunk_count() == 1);
  }

  std::string main_file() const override { return file_; }
  Lookup begin() const override { return expect_version(file_, version_); }

  Stored identify(std::uint64_t chunk, Lookup&) const override {
    Stored stored;
    stored.shared_name = &file_;
    stored.version = version_;
    if (!table_.is_ready()) {
      stored.kind = Stored::Kind::kFromLibrary;
      return stored;
    }
    const std::uint64_t* entry = table_.words + 2 * (chunk + 1);
    stored.offset = entry[0];
    stored.size_bytes = entry[1] & ((std::uint64_t{1} << ChunkTable::kSizeBits) - 1);
    stored.skipped_stages = static_cast<std::uint32_t>(entry[1] >> ChunkTable::kSizeBits);
    if (stored.size_bytes == 0) return stored;
    stored.kind = Stored::Kind::kRange;
    check_stored_size(stored);
    return stored;
  }

 private:
  std::string file_;
  Version version_;
  ChunkTable table_;
};

class ZarrMap final : public ChunkMap {
 public:
  ZarrMap(Layout layout, std::shared_ptr<Storage> storage, ZarrFiles files, LibraryReader library)
      : ChunkMap(std::move(layout), std::move(storage), std::move(library)),
        files_(std::move(files)) {
    in_place_ = this->layout().stages.empty() && !is_slow() && !has_library();
    if (!is_sharded()) return;
    for (const auto count : files_.chunks_per_shard) {
      if (count < 1) throw std::invalid_argument("a shard has no chunks");
      index_bytes_ = checked_product(index_bytes_, count);
    }
    if (files_.chunks_per_shard.size() != grid().size() || index_bytes_ > kMaxChunkBytes) {
      throw std::invalid_argument("the shards do not match the grid");
    }
  }

  Lookup begin() const override {
    return expect_version(files_.metadata_file, files_.metadata_version);
  }

  std::string main_file() const override { return files_.metadata_file; }

  std::string chunk_file(std::uint64_t chunk) const override {
    Extents position;
    coordinates(chunk, position.data());
    std::string name = files_.prefix;
    for (std::size_t axis = 0; axis < grid().size() && !files_.is_scalar; ++axis) {
      if (axis > 0) name += files_.separator;
      name += std::to_string(position[axis] / (is_sharded() ? files_.chunks_per_shard[axis] : 1));
    }
    return name;
  }

  Stored identify(std::uint64_t chunk, Lookup& lookup) const override {
    Stored stored;
    stored.own_name = chunk_file(chunk);
    if (stored.own_name != lookup.last_name) {
      lookup.last_version = storage()->version(stored.own_name);
      if (lookup.last_version == kAbsent) {
        storage()->prove_absent(stored.own_name, files_.metadata_file, files_.metadata_version);
      }
      lookup.last_name = stored.own_name;
    }
    stored.version = lookup.last_version;
    if (has_library()) {
      stored.kind = Stored::Kind::kFromLibrary;
    } else if (stored.version != kAbsent) {
      stored.kind = is_sharded() ? Stored::Kind::kInShard : Stored::Kind::kWholeFile;
    }
    return stored;
  }

  void locate(std::uint64_t chunk, Stored& stored, ChunkCache& cache,
              Counters& counters) const override {
    if (stored.kind != Stored::Kind::kInShard) return;
    Extents position;
    coordinates(chunk, position.data());
    std::uint64_t slot = 0;
    for (std::size_t axis = 0; axis < grid().size(); ++axis) {
      slot = slot * files_.chunks_per_shard[axis] + position[axis] % files_.chunks_per_shard[axis];
    }
    const CacheKey key{mix(mix(layout().identity, stored.version), stored.name()), 0};
    auto index = cache.acquire(key, index_bytes_, ChunkCache::Mode::kWait);
    if (index.must_fill()) {
      read_index(stored, index.data(), counters);
      index.publish();
    }
    stored.offset = load_little<std::uint64_t>(index.data() + kEntryBytes * slot);
    stored.size_bytes = load_little<std::uint64_t>(index.data() + kEntryBytes * slot + 8);
    if (stored.offset == kNoChunk && stored.size_bytes == kNoChunk) {
      stored.kind = Stored::Kind::kUnwritten;
      return;
    }
    stored.kind = Stored::Kind::kRange;
    check_stored_size(stored);
  }

 private:
  static constexpr std::size_t kEntryBytes = 16;
  static constexpr std::uint64_t kNoChunk = ~std::uint64_t{0};

  bool is_sharded() const { return !files_.chunks_per_shard.empty(); }

  void read_index(const Stored& shard, std::byte* into, Counters& counters) const {
    Buffer bytes;
    Read read;
    read.name = &shard.name();
    read.version = shard.version;
    read.size_bytes = index_bytes_ + (files_.index_has_checksum ? 4 : 0);
    read.offset = files_.index_at_end ? -static_cast<std::int64_t>(read.size_bytes) : 0;
    read.into = bytes.resize(read.size_bytes);
    storage()->read(&read, 1);
    counters.bytes_read += read.size_bytes;
    if (files_.index_has_checksum && crc32c({bytes.data(), index_bytes_}) !=
                                         load_little<std::uint32_t>(bytes.data() + index_bytes_)) {
      throw ReadError("the shard's index fails its CRC-32C checksum, so it is damaged");
    }
    std::memcpy(into, bytes.data(), index_bytes_);
  }

  ZarrFiles files_;
  std::size_t index_bytes_ = kEntryBytes;
};

class LibraryMap final : public ChunkMap {
 public:
  LibraryMap(Layout layout, LibraryReader library, std::shared_ptr<Counters> generation)
      : ChunkMap(std::move(layout), nullptr, std::move(library)),
        generation_(std::move(generation)) {}

  Lookup begin() const override { return {generation_->generation.load(), {}, kAbsent}; }

  Stored identify(std::uint64_t, Lookup& lookup) const override {
    Stored stored;
    stored.kind = Stored::Kind::kFromLibrary;
    stored.version = lookup.version;
    return stored;
  }

 private:
  std::shared_ptr<Counters> generation_;
};

class MemoryMap final : public ChunkMap {
 public:
  MemoryMap(Layout layout, const std::byte* data, std::shared_ptr<void> owner)
      : ChunkMap(std::move(layout), nullptr), data_(data), owner_(std::move(owner)) {
    in_place_ = true;
  }

  const std::byte* memory() const override { return data_; }
  Lookup begin() const override { return {}; }
  Stored identify(std::uint64_t, Lookup&) const override { return {}; }

 private:
  const std::byte* data_;
  std::shared_ptr<void> owner_;
};

}  // namespace

ChunkMap::ChunkMap(Layout layout, std::shared_ptr<Storage> storage, LibraryReader library)
    : layout_(std::move(layout)), storage_(std::move(storage)), library_(std::move(library)) {
  const std::size_t rank = layout_.shape.size(), element_bytes = layout_.element.size_bytes;
  if (rank < 1 || rank > kMaxRank || layout_.chunk_shape.size() != rank ||
      layout_.strides.size() != rank || element_bytes == 0 ||
      layout_.fill.size() != element_bytes) {
    throw std::invalid_argument("the layout's parts do not agree");
  }
  chunk_bytes_ = element_bytes;
  std::uint64_t reach_bytes = element_bytes;
  const bool is_in_memory = !storage_ && !library_;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    const auto length = layout_.shape[axis], step = layout_.chunk_shape[axis];
    if (length < 0 || length >> 62 || step < 1) throw std::invalid_argument("bad shape");
    grid_.push_back(length / step + (length % step != 0));
    chunk_count_ = checked_product(chunk_count_, grid_.back());
    chunk_bytes_ = checked_product(chunk_bytes_, step);
    if (is_in_memory) continue;
    reach_bytes =
        checked_product(1, reach_bytes + checked_product(step - 1, layout_.strides[axis]));
  }
  if (reach_bytes > chunk_bytes_) throw std::invalid_argument("the strides leave the chunk");
  chunk_bytes_ += checked_product(1, layout_.header_bytes);
}

ChunkMap::ChunkMap(const ChunkMap& whole, Layout layout) : ChunkMap(whole) {
  layout_ = std::move(layout);
  grid_.resize(layout_.shape.size(), 1);
}

void ChunkMap::coordinates(std::uint64_t chunk, std::int64_t* into) const {
  for (std::size_t axis = grid_.size() - 1; axis > 0; --axis) {
    const auto count = static_cast<std::uint64_t>(grid_[axis]);
    into[axis] = count > 1 ? static_cast<std::int64_t>(chunk % count) : 0;
    if (count > 1) chunk /= count;
  }
  into[0] = static_cast<std::int64_t>(chunk);
}

Lookup ChunkMap::expect_version(const std::string& name, Version version) const {
  const Version found = storage_->version(name);
  if (found == kAbsent) throw file_changed("the file was removed after it was opened");
  if (!have_same_stamps(found, version)) throw file_changed("the file changed after it was opened");
  return {version, {}, kAbsent};
}

void ChunkMap::check_stored_size(const Stored& stored) const {
  const bool fits = layout_.stages.empty() ? stored.size_bytes == chunk_bytes_
                                           : stored.size_bytes <= encoded_bound(chunk_bytes_);
  if (!fits || stored.offset >> 62) {
    throw ReadError("the index is damaged: it gives " + std::to_string(stored.size_bytes) +
                    " bytes at offset " + std::to_string(stored.offset) + " for a chunk of " +
                    std::to_string(chunk_bytes_));
  }
}

std::shared_ptr<ChunkMap> table_map(Layout layout, std::shared_ptr<Storage> storage,
                                    std::string file, Version version, ChunkTable table,
                                    LibraryReader library) {
  if (!library) library = [](std::uint64_t, std::byte*) { throw_not_ready(); };
  return std::make_shared<TableMap>(std::move(layout), std::move(storage), std::move(file), version,
                                    std::move(table), std::move(library));
}

std::shared_ptr<ChunkMap> zarr_map(Layout layout, std::shared_ptr<Storage> storage, ZarrFiles files,
                                   LibraryReader library) {
  return std::make_shared<ZarrMap>(std::move(layout), std::move(storage), std::move(files),
                                   std::move(library));
}

std::shared_ptr<ChunkMap> library_map(Layout layout, LibraryReader library,
                                      std::shared_ptr<Counters> generation) {
  return std::make_shared<LibraryMap>(std::move(layout), std::move(library), std::move(generation));
}

std::shared_ptr<ChunkMap> memory_map(Layout layout, const std::byte* data,
                                     std::shared_ptr<void> owner) {
  return std::make_shared<MemoryMap>(std::move(layout), data, std::move(owner));
}

}  // namespace fastloader::read
