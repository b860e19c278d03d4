// RecordReader::read().
#include <algorithm>
#include <array>
#include <numeric>

#include "records/record_reader.h"
#include "records/units.h"

namespace fastloader::records {

// One call of read(). Records in a decoded unit are delivered while that is leased. The others
// are located, and then fetched, all together.
class RecordReader::Batch {
 public:
  Batch(const RecordReader& reader, const std::vector<std::int64_t>& indices, std::uint64_t seed,
        Sink& sink, const std::atomic<bool>* cancelled)
      : reader_(reader),
        counters_(*reader.counters_),
        sink_(sink),
        cancelled_(cancelled),
        items_(indices.size()),
        gather_(&counters_) {
    std::vector<std::size_t> slots(indices.size());
    std::iota(slots.begin(), slots.end(), 0);
    std::sort(slots.begin(), slots.end(), [&](auto a, auto b) { return indices[a] < indices[b]; });
    std::vector<const Shard*> shards;
    for (std::size_t i = 0; i < slots.size(); ++i) {
      const std::int64_t index = indices[slots[i]];
      const std::size_t shard_number = reader.shard_of(index);
      Item& item = items_[i];
      item.slot = slots[i];
      item.shard = reader.shards_[shard_number].get();
      item.number = index - reader.starts_[shard_number];
      item.draw = read::mix(seed, static_cast<std::uint64_t>(index));
      const std::size_t group = item.shard->group_of(item.number);
      const bool is_new_shard = shards.empty() || shards.back() != item.shard;
      if (is_new_shard) shards.push_back(item.shard);
      if (is_new_shard || runs_.back().group != group)
        runs_.push_back({item.shard, shards.size() - 1, group, &item, &item});
      ++runs_.back().end;
    }
    files_ = open_all(shards);
  }

  void run() {
    for (Run& run : runs_) {
      if (is_cancelled()) return;
      begin(run);
    }
    // No lease may be left to fill while this thread waits for another's.
    if (has_units_pending_) gather_.flush();
    for (Run* run : busy_) {
      if (is_cancelled()) return;
      wait_for(*run);
    }
    finish_those_in_files();
  }

 private:
  using Lease = read::ChunkCache::Lease;
  using Mode = read::ChunkCache::Mode;

  struct Item {
    std::size_t slot = 0;
    const Shard* shard = nullptr;
    std::int64_t number = 0;
    std::uint64_t draw = 0;
    Record record;
    std::optional<Sample> sample;
  };

  // A record that is read whole into its place, and has a checksum.
  struct Checked {
    Item* item;
    std::byte* into;
  };

  // The items of one group.
  struct Run {
    const Shard* shard;
    std::size_t file, group;
    Item *begin, *end;
    Unit unit = {};
    Lease lease = {};
  };

  bool is_cancelled() const { return cancelled_ && cancelled_->load(std::memory_order_relaxed); }
  read::CacheKey key(const Run& run) const { return key_of(files_[run.file], run.group, run.unit); }

  void begin(Run& run) {
    std::optional<Unit> unit = run.shard->unit(run.group);
    if (const auto bulk = reader_.bulk_unit(*run.shard, run.group)) {
      run.unit = *bulk;
      if (reader_.announcements_ > 0) {
        unit = bulk;
      } else if ((run.lease =
                      reader_.cache_->acquire(key(run), bulk->size_bytes, Mode::kIfReady))) {
        ++counters_.cache_hits;  // A sampler in another process has read ahead.
        return serve_lease(run);
      }
    }
    if (!unit) {
      for (Item* item = run.begin; item != run.end; ++item) {
        run.shard->place(item->record, item->number, files_[run.file], gather_);
        in_files_.push_back(item);
      }
      return;
    }
    run.unit = *unit;
    if (reader_.is_cached(*run.shard, run.group, *unit)) {
      run.lease = reader_.cache_->acquire(key(run), unit->size_bytes, Mode::kIfRoom);
      if (!run.lease) return busy_.push_back(&run);
      ++(run.lease.must_fill() ? counters_.cache_misses : counters_.cache_hits);
      if (!run.lease.must_fill()) return serve_lease(run);
    }
    load(run);
  }

  void load(Run& run) {
    const OpenFile& file = files_[run.file];
    std::byte* stored = gather_.scratch(run.unit.stored.size);
    gather_.add(file, run.unit.stored.offset, run.unit.stored.size, stored);
    gather_.then([this, &run, stored] {
      std::byte* output = run.lease ? run.lease.data() : uncached_.get(run.unit.size_bytes);
      decode_unit(*run.shard, run.group, run.unit, stored, output, counters_);
      if (!run.lease) return serve(run, output);
      run.lease.publish();
      serve_lease(run);
    });
    // Holding many leases keeps other readers waiting, which only a network is worth.
    has_units_pending_ = file.storage->is_slow() && !gather_.is_full();
    if (!has_units_pending_) gather_.flush();
  }

  void wait_for(Run& run) {
    run.lease = reader_.cache_->get(key(run), run.unit.size_bytes, counters_, [&](std::byte* to) {
      load_unit(*run.shard, files_[run.file], run.group, run.unit, to, counters_);
    });
    serve_lease(run);
  }

  void serve_lease(Run& run) {
    serve(run, run.lease.data());
    run.lease.used(static_cast<std::uint32_t>(run.end - run.begin));
    const Lease released = std::move(run.lease);
  }

  void serve(const Run& run, const std::byte* decoded) {
    for (Item* item = run.begin; item != run.end; ++item) {
      naming_file(run.shard->file().name, [&] {
        run.shard->place(item->record, item->number, files_[run.file], run.unit, decoded);
      });
      if (item->record.is_in_file()) {
        in_files_.push_back(item);
      } else {
        parse(*item);
        deliver(*item);
      }
    }
  }

  void parse(Item& item) {
    const ShardFile& file = item.shard->file();
    const auto find = [&] { return find_values(*file.schema, item.record, item.draw); };
    item.sample = naming_file(file.name, find, item.number);
  }

  // A small record is read whole, which is quicker than finding out which part is needed.
  static bool wants_whole(const Item& item) {
    const Schema& schema = *item.shard->file().schema;
    const std::uint64_t small_bytes = item.record.is_slow() ? 1 << 20 : 16 << 10;
    return !schema.stored_sizes.empty() && takes_whole_records(schema) &&
           item.record.size() <= small_bytes;
  }

  void finish_those_in_files() {
    const auto is_placed = [](const Item* item) { return item->record.is_placed(); };
    if (!std::all_of(in_files_.begin(), in_files_.end(), is_placed)) gather_.flush();
    for (bool has_misses = true; has_misses;) {
      has_misses = false;
      for (Item* item : in_files_) {
        if (item->sample) continue;
        if (!wants_whole(*item) || item->record.peek({0, item->record.size()})) parse(*item);
        item->record.fetch_misses(gather_);
        has_misses |= !item->sample;
      }
      if (has_misses) gather_.flush();
    }
    for (Item* item : in_files_) {
      if (is_cancelled()) return;
      deliver(*item);
      if (gather_.is_full()) gather_.flush();
    }
    constexpr std::size_t kTogether = storage::HighwayHash::kTogether;
    for (std::size_t done = 0, count; done < to_check_.size(); done += count) {
      if (is_cancelled()) return;
      const std::size_t left = to_check_.size() - done;
      count = left == kTogether + 1 ? kTogether - 1 : std::min(left, kTogether);  // None alone.
      fetch_and_check(&to_check_[done], count);
    }
    gather_.flush();
  }

  void deliver(Item& item) {
    targets_.clear();
    sink_.accept(item.slot, *item.sample, targets_);
    std::uint64_t delivered_bytes = 0;
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Span span = item.sample->values[i].span;
      const Sink::Target target = targets_[i];
      delivered_bytes += span.size;
      if (const std::byte* bytes = item.record.loaded(span)) {
        target.converter ? target.converter->convert(bytes, target.into)
                         : void(std::memcpy(target.into, bytes, span.size));
      } else if (target.converter) {
        std::byte* stored = gather_.scratch(span.size);
        item.record.fetch(span, stored, gather_);
        if (is_checked(item, span)) {
          gather_.then([&item, stored] {
            item.record.checksum->hash.add({stored, item.record.size()});
            verify(item);
          });
        }
        gather_.then([=] { target.converter->convert(stored, target.into); });
      } else if (is_checked(item, span)) {
        to_check_.push_back({&item, target.into});
      } else {
        item.record.fetch(span, target.into, gather_);
      }
    }
    counters_.bytes_delivered += delivered_bytes;
  }

  static bool is_checked(const Item& item, Span span) {
    return item.record.checksum && span.size == item.record.size();
  }

  static void verify(const Item& item) {
    const Checksum& checksum = *item.record.checksum;
    const auto check = [&] {
      if (checksum.hash.value() != checksum.expected) throw Damage("it fails its checksum");
    };
    naming_file(item.shard->file().name, check, item.number);
  }

  // Several records side by side, which hashes faster, in slices that stay in the processor's
  // cache.
  void fetch_and_check(const Checked* records, std::size_t count) {
    constexpr std::size_t kTogether = storage::HighwayHash::kTogether;
    const auto size_of = [&](std::size_t i) { return records[i].item->record.size(); };
    const std::uint64_t slice_bytes = Gather::kLocalBytes / kTogether;
    for (std::uint64_t done = 0;; done += slice_bytes) {
      std::array<storage::HighwayHash*, kTogether> hashes;
      std::array<read::ByteView, kTogether> slices;
      std::size_t unfinished = 0;
      for (std::size_t i = 0; i < count; ++i) {
        if (done >= size_of(i)) continue;
        const Record& record = records[i].item->record;
        const Span slice{done, std::min(slice_bytes, size_of(i) - done)};
        record.fetch(slice, records[i].into + done, gather_);
        hashes[unfinished] = &record.checksum->hash;
        slices[unfinished++] = {records[i].into + done, slice.size};
      }
      if (unfinished == 0) break;
      gather_.then(
          [=] { storage::HighwayHash::add_together(hashes.data(), slices.data(), unfinished); });
      if (gather_.is_full()) gather_.flush();
    }
    for (std::size_t i = 0; i < count; ++i)
      gather_.then([item = records[i].item] { verify(*item); });
  }

  // Room for a unit that bypasses the cache, reused from batch to batch.
  struct Uncached {
    std::byte* get(std::size_t size_bytes) { return buffer().resize(size_bytes); }
    ~Uncached() { buffer().release_if_large(); }
    static read::Buffer& buffer() {
      thread_local read::Buffer kept;
      return kept;
    }
  };

  const RecordReader& reader_;
  read::Counters& counters_;
  Sink& sink_;
  const std::atomic<bool>* cancelled_;
  std::vector<Item> items_;
  std::vector<Run> runs_;
  std::vector<OpenFile> files_;
  std::vector<Run*> busy_;
  std::vector<Item*> in_files_;
  std::vector<Checked> to_check_;
  std::vector<Sink::Target> targets_;
  bool has_units_pending_ = false;
  Uncached uncached_;
  Gather gather_;
};

void RecordReader::read(const std::vector<std::int64_t>& indices, std::uint64_t seed, Sink& sink,
                        const std::atomic<bool>* cancelled) const {
  Batch(*this, indices, seed, sink, cancelled).run();
}

}  // namespace fastloader::records
