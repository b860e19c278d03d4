#include "sources/records/record.h"

#include <algorithm>

namespace fastloader::read {

void OpenFile::read(ReadBatch& reads, std::uint64_t offset, std::size_t size_bytes,
                    std::byte* into) const {
  for (std::uint64_t done = 0, part; done < size_bytes; done += part) {
    const std::uint64_t at = offset + done, within = at % kBlockPayloadBytes;
    part = is_framed ? std::min(size_bytes - done, kBlockPayloadBytes - within) : size_bytes;
    const std::uint64_t framed = at / kBlockPayloadBytes * kBlockBytes + kBlockHeaderBytes + within;
    reads.add(file, is_framed ? framed : at, part, into + done);
  }
}

void Record::place_in_memory(ByteView bytes) {
  memory_ = bytes.data;
  span_ = {0, bytes.size};
  is_placed_ = true;
}

void Record::place_in_file(const OpenFile& file, Span span) {
  file_ = file;
  span_ = span;
  is_placed_ = true;
}

const std::byte* Record::loaded(Span span) const {
  static constexpr std::byte kNothing{};
  if (span.size == 0) return &kNothing;
  if (memory_) return memory_ + span.offset;
  for (const Piece& piece : pieces_) {
    if (piece.span.offset <= span.offset && span.end() <= piece.span.end())
      return piece.bytes.data() + (span.offset - piece.span.offset);
  }
  return nullptr;
}

const std::byte* Record::peek(Span span) {
  const std::byte* bytes = loaded(span);
  if (!bytes) misses_.push_back(span);
  return bytes;
}

void Record::fetch_misses(ReadBatch& reads) {
  // Enough for the header of a pickled array, and for the small columns that follow one.
  constexpr std::uint64_t kLeastBytes = 512;
  for (Span miss : misses_) {
    if (loaded(miss)) continue;  // By a piece that this call has added.
    miss.size = std::min(std::max(miss.size, kLeastBytes), size() - miss.offset);
    Piece& piece = pieces_.emplace_back(Piece{miss, {}});
    fetch(miss, piece.bytes.resize(miss.size), reads);
  }
  misses_.clear();
}

void Record::fetch(Span span, std::byte* into, ReadBatch& reads) const {
  file_.read(reads, span_.offset + span.offset, span.size, into);
}

}  // namespace fastloader::read
