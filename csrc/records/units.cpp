#include "records/units.h"

#include <algorithm>
#include <map>

namespace fastloader::records {

std::vector<OpenFile> open_all(const std::vector<const Shard*>& shards) {
  std::map<read::Storage*, std::vector<const std::string*>> slow_names;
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
    read::Version version = file.index_version;
    if (file.name != file.index_name) version = file.storage->version(file.name);
    if (!checked_index || *checked_index != file.index_name) {
      if (file.storage->version(file.index_name) != file.index_version)
        throw read::FileChanged("'" + file.index_name + "' changed while it was being read.");
      checked_index = &file.index_name;
    }
    if (version == read::kAbsent) {
      throw read::ReadError("Cannot read '" + file.name + "': there is no such file, though '" +
                            file.index_name + "' lists it.");
    }
    files.push_back(shard->open(version));
  }
  return files;
}

read::CacheKey key_of(const OpenFile& file, std::size_t group, const Unit& unit) {
  // The size is part of the key, because an index.json may give the same file another.
  return {read::mix(read::mix(file.version, unit.size_bytes), "records"),
          2 * std::uint64_t{group} + unit.has_records};
}

void decode_unit(const Shard& shard, std::size_t group, const Unit& unit, const std::byte* stored,
                 std::byte* output, read::Counters& counters) {
  naming_file(shard.file().name,
              [&] { shard.decode(group, unit, {stored, unit.stored.size}, output); });
  if (unit.has_records) counters.bytes_decoded += unit.size_bytes;
}

void load_unit(const Shard& shard, const OpenFile& file, std::size_t group, const Unit& unit,
               std::byte* output, read::Counters& counters) {
  Gather gather(&counters);
  std::byte* stored = gather.scratch(unit.stored.size);
  gather.add(file, unit.stored.offset, unit.stored.size, stored);
  gather.then([&] { decode_unit(shard, group, unit, stored, output, counters); });
  gather.flush();
}

bool takes_whole_records(const Schema& schema) {
  const auto has_window = [](const Column& column) { return column.window > 0; };
  return schema.columns.size() >= schema.stored_sizes.size() &&
         std::none_of(schema.columns.begin(), schema.columns.end(), has_window);
}

}  // namespace fastloader::records
