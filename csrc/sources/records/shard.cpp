#include "sources/records/shard.h"

#include <map>

#include "storage/versions.h"

namespace fastloader::read {

std::vector<OpenFile> open_all(const std::vector<const Shard*>& shards) {
  std::map<Storage*, std::vector<const std::string*>> slow_names;
  for (const Shard* shard : shards) {
    const ShardFile& file = shard->file();
    if (!file.storage->is_slow()) continue;
    auto& names = slow_names[file.storage.get()];
    names.insert(names.end(), {&file.name, &file.index_name});
  }
  for (const auto& [storage, names] : slow_names) storage->look_up(names.data(), names.size());

  std::vector<OpenFile> files;
  const std::string* checked_index = nullptr;
  for (const Shard* shard : shards) {
    const ShardFile& file = shard->file();
    Version version = file.index_version;
    if (file.name != file.index_name) version = file.storage->version(file.name);
    if (!checked_index || *checked_index != file.index_name) {
      if (!have_same_stamps(file.storage->version(file.index_name), file.index_version))
        naming_file(file.index_name,
                    [] { throw file_changed("it changed while it was being read"); });
      checked_index = &file.index_name;
    }
    if (version == kAbsent) {
      naming_file(file.name, [&] {
        throw ReadError("there is no such file, though " + in_quotes(file.index_name) +
                        " lists it");
      });
    }
    files.push_back({{file.storage.get(), &file.name, version}, shard->is_framed()});
  }
  return files;
}

CacheKey UnitChunk::key() const {
  // The size is part of the key, because an index.json may give the same file another.
  return {mix(mix(file.file.version, unit.size_bytes), "records"),
          2 * std::uint64_t{group} + unit.has_records};
}

void UnitChunk::request(ReadBatch& reads, Counters&) {
  stored_ = reads.scratch(unit.stored.size);
  file.read(reads, unit.stored.offset, unit.stored.size, stored_);
}

void UnitChunk::decode(const ReadBatch&, std::byte* into, Counters& counters) {
  shard->decode(group, unit, {stored_, unit.stored.size}, into);
  if (unit.has_records) counters.bytes_decoded += unit.size_bytes;
}

}  // namespace fastloader::read
