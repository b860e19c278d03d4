#include "sources/records/riegeli.h"

#include <algorithm>

#include "codecs/codecs.h"

namespace fastloader::read::riegeli {
namespace {

Codec codec_of(std::byte type) {
  switch (static_cast<char>(type)) {
    case 'z':
      return Codec::kZstd;
    case 'b':
      return Codec::kBrotli;
    case 's':
      return Codec::kSnappy;
    default:
      throw damage("a chunk has the unknown compression " + std::to_string(int(type)));
  }
}

}  // namespace

std::uint64_t without_block_headers(std::uint64_t file_offset) {
  const std::uint64_t within = std::max(file_offset % kBlockBytes, kBlockHeaderBytes);
  return file_offset / kBlockBytes * kBlockPayloadBytes + within - kBlockHeaderBytes;
}

HighwayHash new_hash() {
  // "Riegeli/" and "records\n", twice.
  return HighwayHash(
      {0x2f696c6567656952, 0x0a7364726f636572, 0x2f696c6567656952, 0x0a7364726f636572});
}

std::size_t varint_bytes(std::uint64_t value) {
  std::size_t size_bytes = 1;
  while (value >>= 7) ++size_bytes;
  return size_bytes;
}

ByteView Cursor::take(std::uint64_t size_bytes) {
  if (size_bytes > rest_.size) throw damage("a chunk ends too soon");
  const std::byte* taken = rest_.data;
  rest_ = {taken + size_bytes, rest_.size - size_bytes};
  return {taken, size_bytes};
}

std::uint64_t Cursor::varint() {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto part = static_cast<std::uint64_t>(*take(1).data);
    value |= (part & 0x7f) << shift;
    if (part < 0x80) return value;
  }
  throw damage("a number in a chunk is too long");
}

Header parse_header(Cursor& chunk) {
  const std::byte* bytes = chunk.take(kHeaderBytes).data;
  const auto field = [bytes](int i) { return load_little<std::uint64_t>(bytes + 8 * i); };
  if (field(0) != new_hash().add({bytes + 8, kHeaderBytes - 8}).value())
    throw damage("the header of a chunk fails its checksum");
  const auto type = static_cast<char>(bytes[24]);
  if (type == 't') {
    throw mismatch(
        "it was written with ArrayRecord's 'transpose' option, which fastloader does not read. "
        "Write it again without");
  }
  if (type != 'r') throw damage("a chunk that should hold records does not");
  return {field(1), field(2), field(3) >> 8, field(4)};
}

void write_offsets(ByteView sizes, const Header& header, std::uint64_t base, std::byte* output) {
  Cursor cursor(sizes);
  std::uint64_t left = header.decoded_bytes;
  std::memcpy(output, &base, 8);
  for (std::uint64_t record = 1; record <= header.records; ++record) {
    const std::uint64_t size_bytes = cursor.varint();
    if (size_bytes > left) throw damage("the records of a chunk are larger than the chunk");
    left -= size_bytes;
    base += size_bytes;
    std::memcpy(output + 8 * record, &base, 8);
  }
  if (left > 0 || cursor.rest().size > 0) throw damage("the records of a chunk do not fill it");
}

std::uint64_t offset_at(const std::byte* offsets, std::uint64_t record) {
  std::uint64_t offset;
  std::memcpy(&offset, offsets + 8 * record, 8);
  return offset;
}

void decode_chunk(const Header& header, Cursor chunk, std::byte* output) {
  Cursor data(chunk.take(header.data_bytes));
  if (new_hash().add(data.rest()).value() != header.data_hash)
    throw damage("a chunk fails its checksum");
  const std::byte compression = *data.take(1).data;
  Cursor sizes(data.take(data.varint()));
  const std::uint64_t base = offsets_bytes(header.records);
  if (compression == std::byte{0}) {
    write_offsets(sizes.rest(), header, base, output);
    std::memcpy(output + base, data.take(header.decoded_bytes).data, header.decoded_bytes);
    return;
  }
  const Codec codec = codec_of(compression);
  const std::uint64_t sizes_bytes = sizes.varint();
  if (sizes_bytes > header.records * varint_bytes(header.decoded_bytes) ||
      data.varint() != header.decoded_bytes)
    throw damage("a chunk and its header disagree about its size");
  Buffer plain_sizes;
  decode_exactly(codec, sizes.rest(), plain_sizes.resize(sizes_bytes), sizes_bytes);
  write_offsets(plain_sizes.view(), header, base, output);
  if (header.decoded_bytes > 0)
    decode_exactly(codec, data.rest(), output + base, header.decoded_bytes);
}

}  // namespace fastloader::read::riegeli
