// The chunks of a Riegeli file, which is what ArrayRecord builds on.
//
// A chunk is a 40-byte header, a byte that names the codec, the size of the next part, the sizes
// of the records, and the records. The last two parts are compressed separately. Positions here
// do not count the headers of the file's blocks (see OpenFile). Everything throws damage().
#pragma once

#include <cstdint>

#include "sources/records/record.h"

namespace fastloader::read::riegeli {

constexpr std::size_t kHeaderBytes = 40;

std::uint64_t without_block_headers(std::uint64_t file_offset);
HighwayHash new_hash();
std::size_t varint_bytes(std::uint64_t value);

class Cursor {
 public:
  explicit Cursor(ByteView bytes) : rest_(bytes) {}
  ByteView rest() const { return rest_; }
  ByteView take(std::uint64_t size_bytes);
  std::uint64_t varint();

 private:
  ByteView rest_;
};

struct Header {
  std::uint64_t data_bytes, data_hash, records, decoded_bytes;
};

// Of a chunk of plain records. Checks the header's own hash.
Header parse_header(Cursor& chunk);

// Where each record starts and the last ends, counted from `base`, in 8 bytes each.
void write_offsets(ByteView sizes, const Header& header, std::uint64_t base, std::byte* output);
std::uint64_t offset_at(const std::byte* offsets, std::uint64_t record);

inline std::uint64_t offsets_bytes(std::uint64_t records) { return 8 * (records + 1); }

// Checks the hash of what follows the header, and writes the offsets, then the records.
// `output` holds offsets_bytes() + decoded_bytes, and the offsets count from its start.
void decode_chunk(const Header& header, Cursor chunk, std::byte* output);

}  // namespace fastloader::read::riegeli
