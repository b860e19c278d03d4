#include "sources/records/record_reader.h"

#include <algorithm>
#include <map>

#include "pool/batch_source.h"

namespace fastloader::read {

RecordReader::RecordReader(std::vector<std::shared_ptr<const Shard>> shards,
                           std::shared_ptr<Counters> counters)
    : shards_(std::move(shards)), starts_{0}, counters_(std::move(counters)) {
  for (const auto& shard : shards_) starts_.push_back(starts_.back() + shard->record_count());
}

void RecordReader::use_cache(std::shared_ptr<ChunkCache> cache, bool keeps_single_records) {
  cache_ = std::move(cache);
  keeps_single_records_ = keeps_single_records;
}

std::size_t RecordReader::shard_of(std::int64_t index) const {
  check_index(index, size());
  return std::upper_bound(starts_.begin(), starts_.end(), index) - starts_.begin() - 1;
}

std::optional<Unit> RecordReader::bulk_unit(const Shard& shard, std::size_t group) const {
  const auto unit = shard.bulk_unit(group);
  const bool is_worthwhile = unit && cache_ && shard.file().schema->takes_whole_records() &&
                             unit->size_bytes <= cache_->budget_bytes() / 2;
  return is_worthwhile ? unit : std::nullopt;
}

bool RecordReader::is_cached(const Shard& shard, std::size_t group, const Unit& unit) const {
  const bool is_single = shard.first_record(group + 1) - shard.first_record(group) == 1;
  return cache_ && (!is_single || !unit.has_records || keeps_single_records_);
}

Grouping RecordReader::grouping() const {
  Grouping grouping;
  for (std::size_t number = 0; number < shards_.size(); ++number) {
    const Shard& shard = *shards_[number];
    for (std::size_t group = 0; group < shard.group_count(); ++group) {
      const std::int64_t first = shard.first_record(group);
      const std::int64_t records = shard.first_record(group + 1) - first;
      if (records == 0) continue;
      grouping.starts.push_back(starts_[number] + first);
      auto unit = shard.unit(group);
      if (unit && !unit->has_records) grouping.table_bytes += unit->size_bytes;
      if (unit && unit->has_records) grouping.needs_whole_groups = true;
      if (const auto bulk = bulk_unit(shard, group)) unit = bulk;
      // With no cache yet, the caller is finding out how large one should be.
      if (!cache_ && shard.bulk_unit(group) && shard.file().schema->takes_whole_records())
        unit = shard.bulk_unit(group);
      if (!unit || !unit->has_records) continue;
      grouping.total_bytes += unit->size_bytes;
      if (records > 1)
        grouping.largest_bytes = std::max<std::uint64_t>(grouping.largest_bytes, unit->size_bytes);
    }
  }
  grouping.starts.push_back(size());
  return grouping;
}

std::vector<Upcoming> RecordReader::upcoming(const std::vector<std::int64_t>& indices) const {
  std::vector<Upcoming> chunks;
  std::vector<const Shard*> shards;
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> position_of_group;
  for (std::size_t sample = 0; sample < indices.size(); ++sample) {
    const std::int64_t index = indices[sample];
    const std::size_t number = shard_of(index);
    const Shard& shard = *shards_[number];
    const std::size_t group = shard.group_of(index - starts_[number]);
    auto unit = bulk_unit(shard, group);
    if (!unit) unit = shard.unit(group);
    if (!unit || !unit->has_records || !is_cached(shard, group, *unit)) continue;
    const auto [entry, is_new] = position_of_group.try_emplace({number, group}, chunks.size());
    if (is_new) {
      const auto chunk = std::make_shared<UnitChunk>(shards_[number], OpenFile{}, group);
      chunk->unit = *unit;
      chunks.push_back({cache_, chunk, counters_, 0, false, sample});
      shards.push_back(&shard);
    }
    ++chunks[entry->second].uses;
    chunks[entry->second].last_sample = sample;
  }
  const std::vector<OpenFile> files = open_all(shards);
  for (std::size_t i = 0; i < files.size(); ++i) {
    static_cast<UnitChunk&>(*chunks[i].chunk).file = files[i];
  }
  return chunks;
}

}  // namespace fastloader::read
