// RecordReader::read().
#include <algorithm>
#include <array>
#include <numeric>

#include "sources/records/record_reader.h"

namespace fastloader::read {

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
        reads_(&counters_),
        loader_(reader.cache_.get(), counters_, cancelled, [this](Chunk& run, const std::byte* at) {
          return serve(static_cast<Run&>(run), at);
        }) {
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
      item.draw = draw_of(seed, index);
      const std::size_t group = item.shard->group_of(item.number);
      const bool is_new_shard = shards.empty() || shards.back() != item.shard;
      if (is_new_shard) shards.push_back(item.shard);
      if (is_new_shard || runs_.back().group != group) {
        runs_.push_back(
            {{reader.shards_[shard_number], {}, group}, shards.size() - 1, &item, &item});
      }
      ++runs_.back().end;
    }
    const std::vector<OpenFile> files = open_all(shards);
    for (Run& run : runs_) run.file = files[run.file_number];
  }

  void run() {
    for (Run& run : runs_) begin(run);
    loader_.finish();
    if (!is_set(cancelled_)) finish_those_in_files();
  }

 private:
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
  struct Run : UnitChunk {
    Run(UnitChunk chunk, std::size_t number, Item* from, Item* to)
        : UnitChunk(std::move(chunk)), file_number(number), begin(from), end(to) {}
    std::size_t file_number;
    Item *begin, *end;
  };

  void begin(Run& run) {
    std::optional<Unit> unit = run.shard->unit(run.group);
    if (const auto bulk = reader_.bulk_unit(*run.shard, run.group)) {
      run.unit = *bulk;
      if (loader_.use_if_ready(run)) return;  // The sampler may be in another process.
      if (reader_.is_announced()) unit = bulk;
    }
    if (!unit) {
      for (Item* item = run.begin; item != run.end; ++item) {
        run.shard->place(item->record, item->number, run.file, reads_);
        in_files_.push_back(item);
      }
      return;
    }
    run.unit = *unit;
    const bool is_cached = reader_.is_cached(*run.shard, run.group, *unit);
    if (!is_cached || !loader_.use_if_ready(run)) loader_.add({&run, is_cached});
  }

  std::uint32_t serve(const Run& run, const std::byte* decoded) {
    for (Item* item = run.begin; item != run.end; ++item) {
      naming_file(run.shard->file().name, [&] {
        run.shard->place(item->record, item->number, run.file, run.unit, decoded);
      });
      if (item->record.is_in_file()) {
        in_files_.push_back(item);
      } else {
        parse(*item);
        deliver(*item);
      }
    }
    return static_cast<std::uint32_t>(run.end - run.begin);
  }

  template <class Work>
  static void naming(const Item& item, Work&& work) {
    naming_file(item.shard->file().name, work, item.number);
  }

  static void parse(Item& item) {
    naming(item, [&] {
      const auto fields = item.shard->fields(item.record, item.number);
      if (!fields) return;
      item.sample = find_values(*item.shard->file().schema, item.record, *fields, item.draw);
    });
  }

  // A small record is read whole, which is quicker than finding out which part is needed.
  static bool wants_whole(const Item& item) {
    const Schema& schema = *item.shard->file().schema;
    const std::uint64_t small_bytes = item.record.is_slow() ? 1 << 20 : 16 << 10;
    return !schema.stored_sizes.empty() && schema.takes_whole_records() &&
           item.record.size() <= small_bytes;
  }

  void finish_those_in_files() {
    const auto is_placed = [](const Item* item) { return item->record.is_placed(); };
    if (!std::all_of(in_files_.begin(), in_files_.end(), is_placed)) reads_.flush();
    for (bool has_misses = true; has_misses;) {
      has_misses = false;
      for (Item* item : in_files_) {
        if (item->sample) continue;
        if (!wants_whole(*item) || item->record.peek({0, item->record.size()})) parse(*item);
        item->record.fetch_misses(reads_);
        has_misses |= !item->sample;
      }
      if (has_misses) reads_.flush();
    }
    for (Item* item : in_files_) {
      if (is_set(cancelled_)) return;
      deliver(*item);
      if (reads_.is_full()) reads_.flush();
    }
    constexpr std::size_t kTogether = HighwayHash::kTogether;
    for (std::size_t done = 0, count; done < to_check_.size(); done += count) {
      if (is_set(cancelled_)) return;
      const std::size_t left = to_check_.size() - done;
      count = left == kTogether + 1 ? kTogether - 1 : std::min(left, kTogether);  // None alone.
      fetch_and_check(&to_check_[done], count);
    }
    reads_.flush();
  }

  void deliver(Item& item) {
    targets_.clear();
    naming(item, [&] { sink_.accept(item.slot, *item.sample, targets_); });
    std::uint64_t delivered_bytes = 0;
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Span span = item.sample->values[i].span;
      const std::byte* kept = item.sample->values[i].kept;
      const Sink::Target target = targets_[i];
      const auto finish = [&item, target, span](const std::byte* bytes) {
        if (!target.chain) return void(std::memcpy(target.into, bytes, span.size));
        naming(item, [&] { target.chain->run({bytes, span.size}, item.draw, target.into); });
      };
      delivered_bytes += span.size;
      if (const std::byte* bytes = kept ? kept : item.record.loaded(span)) {
        finish(bytes);
      } else if (target.chain) {
        std::byte* stored = reads_.scratch(span.size);
        item.record.fetch(span, stored, reads_);
        if (is_checked(item, span)) {
          reads_.then([&item, stored] {
            item.record.checksum->hash.add({stored, item.record.size()});
            verify(item);
          });
        }
        reads_.then([=] { finish(stored); });
      } else if (is_checked(item, span)) {
        to_check_.push_back({&item, target.into});
      } else {
        item.record.fetch(span, target.into, reads_);
      }
    }
    counters_.bytes_delivered += delivered_bytes;
  }

  static bool is_checked(const Item& item, Span span) {
    return item.record.checksum && span.size == item.record.size();
  }

  static void verify(const Item& item) {
    const Checksum& checksum = *item.record.checksum;
    naming(item, [&] {
      if (checksum.hash.value() != checksum.expected) throw damage("it fails its checksum");
    });
  }

  // Several records side by side, which hashes faster, in slices that stay in the processor's
  // cache.
  void fetch_and_check(const Checked* records, std::size_t count) {
    constexpr std::size_t kTogether = HighwayHash::kTogether;
    const auto size_of = [&](std::size_t i) { return records[i].item->record.size(); };
    const std::uint64_t slice_bytes = ReadBatch::round_bytes(false) / kTogether;
    for (std::uint64_t done = 0;; done += slice_bytes) {
      std::array<HighwayHash*, kTogether> hashes;
      std::array<ByteView, kTogether> slices;
      std::size_t unfinished = 0;
      for (std::size_t i = 0; i < count; ++i) {
        if (done >= size_of(i)) continue;
        const Record& record = records[i].item->record;
        const Span slice{done, std::min(slice_bytes, size_of(i) - done)};
        record.fetch(slice, records[i].into + done, reads_);
        hashes[unfinished] = &record.checksum->hash;
        slices[unfinished++] = {records[i].into + done, slice.size};
      }
      if (unfinished == 0) break;
      reads_.then([=] { HighwayHash::add_together(hashes.data(), slices.data(), unfinished); });
      if (reads_.is_full()) reads_.flush();
    }
    for (std::size_t i = 0; i < count; ++i)
      reads_.then([item = records[i].item] { verify(*item); });
  }

  const RecordReader& reader_;
  Counters& counters_;
  Sink& sink_;
  const std::atomic<bool>* cancelled_;
  std::vector<Item> items_;
  std::vector<Run> runs_;
  std::vector<Item*> in_files_;
  std::vector<Checked> to_check_;
  std::vector<Sink::Target> targets_;
  ReadBatch reads_;
  ChunkLoader loader_;
};

void RecordReader::read(const std::vector<std::int64_t>& indices, std::uint64_t seed, Sink& sink,
                        const std::atomic<bool>* cancelled) const {
  Batch(*this, indices, seed, sink, cancelled).run();
}

}  // namespace fastloader::read
