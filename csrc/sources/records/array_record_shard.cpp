#include "sources/records/array_record_shard.h"

#include <algorithm>
#include <array>

namespace fastloader::read {
namespace {

using riegeli::Cursor;
using riegeli::kHeaderBytes;

constexpr std::uint64_t kPostscriptMagic = 0x71930e704fdae05e;
constexpr std::size_t kLongestVarint = 10;

// Fields 1 to 3 of a protocol buffer, which are all that ArrayRecord's messages need.
struct Message {
  std::array<std::uint64_t, 4> numbers{};
  ByteView nested;  // Field 1, if it is a message.

  explicit Message(ByteView bytes) {
    for (Cursor cursor(bytes); cursor.rest().size > 0;) {
      const std::uint64_t tag = cursor.varint(), field = tag / 8, wire_type = tag % 8;
      if (wire_type == 0) {
        const std::uint64_t value = cursor.varint();
        if (field < numbers.size()) numbers[field] = value;
      } else if (wire_type == 2) {
        const ByteView value = cursor.take(cursor.varint());
        if (field == 1) nested = value;
      } else if (wire_type == 1 || wire_type == 5) {
        cursor.take(wire_type == 1 ? 8 : 4);
      } else {
        throw damage("its footer is malformed");
      }
    }
  }
};

// The footer or the postscript: a chunk whose records are messages.
class MessageChunk {
 public:
  MessageChunk(const OpenFile& file, Span room, std::uint64_t max_records) {
    Buffer stored;
    const auto load = [&](std::uint64_t size_bytes) {
      ReadBatch reads(nullptr);
      file.read(reads, room.offset, size_bytes, stored.resize(size_bytes));
      reads.flush();
      return Cursor(stored.view());
    };
    Cursor chunk = load(std::min<std::uint64_t>(room.size, 4096));
    header_ = riegeli::parse_header(chunk);
    constexpr std::uint64_t kEntryBytes = 64, kSettingsBytes = 1 << 16;
    if (header_.data_bytes > room.size - kHeaderBytes || header_.records == 0 ||
        header_.records > max_records ||
        header_.decoded_bytes > header_.records * kEntryBytes + kSettingsBytes)
      throw damage("its footer is larger than the file allows");
    if (header_.data_bytes > chunk.rest().size) {
      chunk = load(kHeaderBytes + header_.data_bytes);
      chunk.take(kHeaderBytes);
    }
    decoded_.resize(riegeli::offsets_bytes(header_.records) + header_.decoded_bytes);
    riegeli::decode_chunk(header_, chunk, decoded_.data());
    is_compressed_ = *chunk.rest().data != std::byte{0};
  }

  std::uint64_t size() const { return header_.records; }
  bool is_compressed() const { return is_compressed_; }
  Message operator[](std::uint64_t i) const {
    const std::uint64_t begin = riegeli::offset_at(decoded_.data(), i);
    return Message({decoded_.data() + begin, riegeli::offset_at(decoded_.data(), i + 1) - begin});
  }

 private:
  riegeli::Header header_;
  Buffer decoded_;
  bool is_compressed_;
};

ArrayRecordIndex read_index(const OpenFile& file, std::uint64_t file_bytes) {
  if (file_bytes < 2 * kBlockBytes || file_bytes % kBlockBytes != 0)
    throw damage("it does not end as an ArrayRecord does, so it was cut short or never closed");
  const std::uint64_t last_block = riegeli::without_block_headers(file_bytes - kBlockBytes);
  const Message postscript = MessageChunk(file, {last_block, kBlockPayloadBytes}, 16)[0];
  const std::uint64_t footer_at = riegeli::without_block_headers(postscript.numbers[1]);
  if (postscript.numbers[2] != kPostscriptMagic || footer_at >= last_block)
    throw damage("it has no ArrayRecord postscript");

  const MessageChunk footer(file, {footer_at, last_block - footer_at},
                            footer_at / kHeaderBytes + 1);
  const Message summary(footer[0].nested);
  if (summary.numbers[1] != 1) {
    throw mismatch("it is of ArrayRecord version " + std::to_string(summary.numbers[1]) +
                   ", and only 1 is known");
  }
  // The writer compresses the footer as it does the records. Each chunk is checked when read.
  ArrayRecordIndex index{{}, footer.is_compressed()};
  index.chunks.reserve(footer.size());
  std::uint64_t records = 0;
  for (std::uint64_t i = 1; i < footer.size(); ++i) {
    const Message entry = footer[i];
    const std::uint64_t position = riegeli::without_block_headers(entry.numbers[1]);
    const std::uint64_t decoded_bytes = entry.numbers[2], count = entry.numbers[3];
    const std::uint64_t end = i + 1 < footer.size()
                                  ? riegeli::without_block_headers(footer[i + 1].numbers[1])
                                  : footer_at;
    // Riegeli pads a chunk to a byte for each record, counting the headers of blocks.
    if (end > footer_at || position >= end || end - position < kHeaderBytes ||
        count / 2 > end - position || (!index.is_compressed && decoded_bytes > end - position))
      throw damage("its footer gives chunk " + std::to_string(i - 1) + " an impossible place");
    if (index.is_compressed && std::max(decoded_bytes, end - position) > kMaxChunkBytes) {
      throw mismatch("chunk " + std::to_string(i - 1) + " decodes to " +
                     std::to_string(decoded_bytes) +
                     " bytes, over the limit of 4 GiB. Write it with a smaller "
                     "group_size");
    }
    if (count > 0) index.chunks.push_back({position, records, decoded_bytes});
    records += count;
  }
  index.chunks.push_back({footer_at, records, 0});
  if (summary.numbers[2] != footer.size() - 1 || summary.numbers[3] != records)
    throw damage("the counts in its footer disagree");
  return index;
}

}  // namespace

ArrayRecordIndex read_array_record_index(Storage& storage, const std::string& name, Version version,
                                         std::uint64_t file_bytes) {
  return naming_file(name,
                     [&] { return read_index({{&storage, &name, version}, true}, file_bytes); });
}

std::size_t ArrayRecordShard::group_of(std::int64_t record) const {
  const auto number = static_cast<std::uint64_t>(record);
  // All groups but the last are of one size as a rule, and a search misses the processor's cache.
  const std::size_t guess = std::min<std::size_t>(number / records_in(0), group_count() - 1);
  if (chunks_[guess].first_record <= number && number < chunks_[guess + 1].first_record)
    return guess;
  const auto is_before = [](std::uint64_t n, const auto& chunk) { return n < chunk.first_record; };
  return std::upper_bound(chunks_.begin(), chunks_.end(), number, is_before) - chunks_.begin() - 1;
}

std::optional<Unit> ArrayRecordShard::unit(std::size_t group) const {
  const auto& chunk = chunks_[group];
  const std::uint64_t records = records_in(group), offsets = riegeli::offsets_bytes(records);
  const Span stored{chunk.position, chunks_[group + 1].position - chunk.position};
  if (!index_->is_compressed && records == 1) return std::nullopt;
  // Reading all of a small group costs little, and lets its checksum be tested.
  constexpr std::uint64_t kSmallBytes = 1 << 20;
  const bool is_windowed = file().schema->columns.at(0).window > 0;
  if (index_->is_compressed || (chunk.decoded_bytes <= kSmallBytes && !is_windowed))
    return Unit{stored, offsets + chunk.decoded_bytes, true};
  const std::uint64_t head_bytes =
      kHeaderBytes + 1 + kLongestVarint + records * riegeli::varint_bytes(chunk.decoded_bytes);
  return Unit{{stored.offset, std::min(stored.size, head_bytes)}, offsets, false};
}

riegeli::Header ArrayRecordShard::checked_header(std::size_t group, Cursor& chunk) const {
  const riegeli::Header header = riegeli::parse_header(chunk);
  if (header.records != records_in(group) || header.decoded_bytes != chunks_[group].decoded_bytes)
    throw damage("chunk " + std::to_string(group) + " is not what the footer says");
  return header;
}

ByteView ArrayRecordShard::plain_sizes(const riegeli::Header& header, Cursor& chunk) const {
  const std::byte* data = chunk.take(1).data;
  if (*data != std::byte{0}) throw damage("a chunk is compressed, and the footer is not");
  const ByteView sizes = chunk.take(chunk.varint());
  if (header.data_bytes != (chunk.rest().data - data) + header.decoded_bytes)
    throw damage("a chunk and its header disagree about its size");
  return sizes;
}

void ArrayRecordShard::decode(std::size_t group, const Unit& unit, ByteView stored,
                              std::byte* output) const {
  Cursor chunk(stored);
  const riegeli::Header header = checked_header(group, chunk);
  if (unit.has_records) return riegeli::decode_chunk(header, chunk, output);
  const ByteView sizes = plain_sizes(header, chunk);
  const std::uint64_t first_at = unit.stored.offset + (chunk.rest().data - stored.data);
  riegeli::write_offsets(sizes, header, first_at, output);
}

void ArrayRecordShard::place(Record& record, std::int64_t number, const OpenFile& file,
                             const Unit& unit, const std::byte* decoded) const {
  const std::uint64_t within = number - first_record(group_of(number));
  const std::uint64_t begin = riegeli::offset_at(decoded, within);
  const std::uint64_t size_bytes = riegeli::offset_at(decoded, within + 1) - begin;
  if (unit.has_records) return record.place_in_memory({decoded + begin, size_bytes});
  record.place_in_file(file, {begin, size_bytes});
}

// The only record of an uncompressed chunk. Its place follows from the footer, so the chunk's
// header comes in the same request.
void ArrayRecordShard::place(Record& record, std::int64_t number, const OpenFile& file,
                             ReadBatch& reads) const {
  const std::size_t group = group_of(number);
  const auto& entry = chunks_[group];
  const std::size_t head_bytes = kHeaderBytes + 2 + riegeli::varint_bytes(entry.decoded_bytes);
  record.place_in_file(file, {entry.position + head_bytes, entry.decoded_bytes});
  record.checksum = std::make_unique<Checksum>(Checksum{riegeli::new_hash()});
  std::byte* head = reads.scratch(head_bytes);
  file.read(reads, entry.position, head_bytes, head);
  reads.then([this, group, head, head_bytes, &checksum = *record.checksum] {
    naming_file(this->file().name, [&] {
      Cursor chunk({head, head_bytes});
      const riegeli::Header header = checked_header(group, chunk);
      checksum.hash.add(chunk.rest());
      checksum.expected = header.data_hash;
      plain_sizes(header, chunk);
      if (chunk.rest().size > 0) throw damage("a chunk and its header disagree about its size");
    });
  });
}

}  // namespace fastloader::read
