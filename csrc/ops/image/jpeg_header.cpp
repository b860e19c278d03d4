#include "ops/image/jpeg_header.h"

#include <string_view>

namespace fastloader::image {
namespace {

using namespace std::string_view_literals;

// ITU T.81, table B.1.
enum Marker : unsigned {
  kBaselineFrame = 0xc0,
  kProgressiveFrame = 0xc2,
  kHuffmanTables = 0xc4,
  kFirstRestart = 0xd0,
  kLastRestart = 0xd7,
  kEndOfImage = 0xd9,
  kStartOfScan = 0xda,
  kQuantisationTables = 0xdb,
  kRestartInterval = 0xdd,
  kFirstApplication = 0xe0,
  kLastApplication = 0xef,
  kComment = 0xfe,
};

[[noreturn]] void refuse_damage() { throw Unusual("it is cut short or damaged"); }

std::size_t number_at(std::string_view bytes, std::size_t at, std::size_t size_bytes = 1) {
  if (at > bytes.size() || size_bytes > bytes.size() - at) refuse_damage();
  return read::load_big<std::size_t>(reinterpret_cast<const std::byte*>(&bytes[at]), size_bytes);
}

bool starts_with(std::string_view bytes, std::string_view prefix) {
  return bytes.substr(0, prefix.size()) == prefix;
}

// Pillow parses these segments, which libjpeg passes over, and fails on some short ones.
void check_metadata(std::string_view body) {
  if (starts_with(body, "MPF\0"sv)) throw Unusual("it may hold several pictures");
  for (const auto kind : {"JFIF"sv, "Adobe"sv}) {
    if (starts_with(body, kind) && body.size() < 12) refuse_damage();
  }
  if (starts_with(body, "ICC_PROFILE\0"sv) && body.size() < 14) refuse_damage();
  if (!starts_with(body, "Photoshop 3.0\0"sv)) return;
  for (std::size_t at = 14; at < body.size() && starts_with(body.substr(at), "8BIM");) {
    at += 7 + number_at(body, at + 6);  // Its code and name. Each part is padded to an even size.
    at += at % 2;
    at += 4 + number_at(body, at, 4);
    at += at % 2;
  }
}

void check_tables(std::string_view body) {
  std::size_t at = 0;
  while (at < body.size()) at += number_at(body, at) < 16 ? 65 : 129;
  if (at != body.size()) refuse_damage();
}

// Each has its kind and number, the counts of codes of 16 lengths, and a symbol for each code.
void note_huffman_tables(std::string_view body, std::size_t offset, JpegHeader& header) {
  for (std::size_t at = 0; at < body.size();) {
    const std::size_t name = number_at(body, at++);
    std::size_t size_bytes = 16;
    for (std::size_t length = 0; length < 16; ++length) size_bytes += number_at(body, at + length);
    if (name / 16 > 1 || name % 16 > 3 || at + size_bytes > body.size()) refuse_damage();
    header.huffman_tables[name / 16][name % 16] = {offset + at, size_bytes};
    at += size_bytes;
  }
}

// Within a scan, 0xff is followed by zero or a restart marker. Anything else ends it.
void check_scan_ends_image(std::string_view scan) {
  for (std::size_t at = scan.find('\xff'); at != scan.npos; at = scan.find('\xff', at + 2)) {
    const std::size_t marker = number_at(scan, at + 1);
    if (marker == kEndOfImage) return;
    if (marker != 0 && (marker < kFirstRestart || marker > kLastRestart)) break;
  }
  refuse_damage();
}

}  // namespace

JpegHeader read_jpeg_header(read::ByteView file, std::int64_t most_pixels) {
  std::string_view rest(reinterpret_cast<const char*>(file.data), file.size);
  if (!starts_with(rest, "\xff\xd8\xff")) throw Unusual("it is not a JPEG file");
  rest.remove_prefix(2);
  JpegHeader header;
  std::size_t components = 0;
  for (;;) {
    const std::size_t marker = number_at(rest, 1), length = number_at(rest, 2, 2);
    if (number_at(rest, 0) != 0xff || length < 2 || length > rest.size() - 2) refuse_damage();
    const std::string_view body = rest.substr(4, length - 2);
    rest.remove_prefix(2 + length);
    const JpegHeader::Part part{file.size - rest.size() - body.size(), body.size()};
    if (marker >= kBaselineFrame && marker <= kProgressiveFrame && components == 0) {
      components = number_at(body, 5);
      header.size.height = static_cast<std::int64_t>(number_at(body, 1, 2));
      header.size.width = static_cast<std::int64_t>(number_at(body, 3, 2));
      header.frame = part;
      header.is_grey = components == 1;
      header.has_several_scans = marker == kProgressiveFrame;
      if (number_at(body, 0) != 8 || (components != 1 && components != 3)) {
        throw Unusual("it is neither 8-bit grey nor 8-bit colour");
      }
    } else if (marker >= kFirstApplication && marker <= kLastApplication) {
      check_metadata(body);
    } else if (marker == kQuantisationTables) {
      check_tables(body);
    } else if (marker == kHuffmanTables) {
      note_huffman_tables(body, part.offset, header);
    } else if (marker == kRestartInterval) {
      header.restart_interval = static_cast<int>(number_at(body, 0, 2));
    } else if (marker == kStartOfScan) {
      header.scan = part;
      header.has_several_scans |= number_at(body, 0) != components;
      break;
    } else if (marker != kComment) {
      throw Unusual("it has an unusual marker");
    }
  }
  const std::int64_t pixels = header.size.width * header.size.height;
  if (pixels == 0) refuse_damage();
  if (pixels > most_pixels) throw Unusual("it has more pixels than Pillow's limit");
  // libjpeg reads all of several scans before it gives a row, and so meets any damage itself.
  if (!header.has_several_scans) check_scan_ends_image(rest);
  return header;
}

}  // namespace fastloader::image
