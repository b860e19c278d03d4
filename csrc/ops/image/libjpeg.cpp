// libjpeg reports an error by a call that must not return. That jumps back to the function which
// called into it, so such a function has no local that needs destroying.
#include "ops/image/libjpeg.h"

#include <algorithm>
#include <csetjmp>

#include "ops/image/jpeg_scan.h"
#include "os/os.h"

namespace fastloader::image {
namespace {

// Colour is upsampled from its neighbours, and at the edge of a crop libjpeg has none.
constexpr int kMargin = 2;
// It upsamples another way when a row has only a sample or two of colour.
constexpr int kLeastWidth = 32;
constexpr int kRowsAtOnce = 16;
constexpr char kFindsFault[] = "libjpeg finds fault with it";

// What libjpeg's calls back to us can reach.
struct Client {
  std::jmp_buf landing;
  JpegScan* scan = nullptr;
};

[[noreturn]] void give_up(abi::Decompressor* decompressor) {
  std::longjmp(static_cast<Client*>(decompressor->client)->landing, 1);
}

abi::Source source_of(read::ByteView file) {
  const auto nothing = [](abi::Decompressor*) {};
  const auto skip = [](abi::Decompressor* self, long count) {
    const auto size_bytes = static_cast<std::size_t>(std::max(count, 0L));
    if (size_bytes > self->source->left_bytes) give_up(self);
    self->source->next += size_bytes;
    self->source->left_bytes -= size_bytes;
  };
  return {file.data, file.size,
          nothing,   [](abi::Decompressor* self) -> int { give_up(self); },
          skip,      [](abi::Decompressor* self, int) -> int { give_up(self); },
          nothing};
}

Span columns_to_decode(const JpegHeader& header, Span wanted) {
  const int width = static_cast<int>(header.size.width);
  // Where scans are missing, a block is smoothed by those around it, but not across a crop's edge.
  if (header.has_several_scans) return {0, width};
  const int begin = std::max(std::min(wanted.begin - kMargin, width - kLeastWidth), 0);
  return {begin, std::min(std::max(wanted.end + kMargin, begin + kLeastWidth), width)};
}

}  // namespace

// New for each file, or one without tables would be decoded with those of the last.
struct Libjpeg::Run : Client {
  Run(const Libjpeg& of, read::ByteView file) : library(of), source(source_of(file)) {
    decompressor.errors = library.default_errors_(&errors);
    decompressor.client = static_cast<Client*>(this);
    errors.on_error = give_up;
    errors.on_message = [](Decompressor* self, int level) {
      if (level < 0) give_up(self);
    };
  }
  Run(const Run&) = delete;
  ~Run() {
    library.destroy_(&decompressor);
    if (scan) scan->release_if_large();
  }

  const Libjpeg& library;
  Decompressor decompressor{};
  abi::ErrorManager errors{};
  abi::Source source;
  Pixels result;
};

std::shared_ptr<Libjpeg> Libjpeg::find(const std::string& path) {
  auto found = std::make_shared<Libjpeg>();
  bool has_all = true;
  const auto load = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(os::library_symbol(path, name));
    has_all = has_all && function;
  };
  load(found->default_errors_, "jpeg_std_error");
  load(found->create_, "jpeg_CreateDecompress");
  load(found->read_header_, "jpeg_read_header");
  load(found->start_, "jpeg_start_decompress");
  load(found->crop_, "jpeg_crop_scanline");
  load(found->skip_rows_, "jpeg_skip_scanlines");
  load(found->read_rows_, "jpeg_read_scanlines");
  load(found->destroy_, "jpeg_destroy_decompress");
  if (!has_all) return nullptr;
  for (const abi::Version version : abi::kVersions) {
    found->version_ = version;
    if (Run run(*found, {}); found->create(run)) return found;
  }
  return nullptr;
}

bool Libjpeg::create(Run& run) const {
  if (setjmp(run.landing)) return false;
  create_(&run.decompressor, version_.number, version_.decompressor_bytes);
  run.decompressor.source = &run.source;
  return true;
}

bool Libjpeg::start(Run& run, const JpegHeader& header, int colour_space) const {
  if (setjmp(run.landing)) return false;
  Decompressor* const self = &run.decompressor;
  read_header_(self, true);
  if (!(Size{self->width, self->height} == header.size)) return false;
  self->output_colour_space = colour_space;
  return start_(self);
}

void Libjpeg::use_our_scan(Run& run, read::ByteView file, const JpegHeader& header) const {
  JpegScan& scan = FASTLOADER_PER_THREAD(JpegScan);
  if (!scan.open(file, header)) return;
  run.scan = &scan;
  abi::EntropyDecoder* decoder;
  const auto* const end =
      reinterpret_cast<const char*>(&run.decompressor) + version_.decompressor_bytes;
  std::memcpy(&decoder, end - abi::EntropyDecoder::kBytesFromEnd, sizeof decoder);
  decoder->decode_unit = [](Decompressor* self, std::int16_t** blocks) {
    if (!static_cast<Client*>(self->client)->scan->read_unit(blocks)) give_up(self);
    return 1;
  };
}

bool Libjpeg::read_rows(Run& run, std::uint8_t* const* rows, const int count) const {
  if (setjmp(run.landing)) return false;
  for (int y = 0; y < count;) {
    const unsigned done =
        read_rows_(&run.decompressor, const_cast<std::uint8_t**>(rows + y), count - y);
    if (done == 0) return false;
    y += static_cast<int>(done);
  }
  return true;
}

bool Libjpeg::decode_rows(Run& run, const JpegHeader& header, const Window window,
                          read::Buffer& into) const {
  if (setjmp(run.landing)) return false;
  Decompressor* const self = &run.decompressor;
  const Span columns = columns_to_decode(header, window.x);
  unsigned left = columns.begin, width = columns.size();
  if (width < self->width) crop_(self, &left, &width);  // It widens them to whole blocks.
  if (run.scan) run.scan->keep_columns({int(left), int(left + width)});
  // Rows that are aligned get stores which pass the cache by, and these are read again at once.
  const std::size_t stride_bytes = (std::size_t{width} * kPixelBytes + 31) / 32 * 32;
  auto* data = reinterpret_cast<std::uint8_t*>(into.resize(stride_bytes * window.y.size() + 8));
  data += 8;

  unsigned to_skip = window.y.begin;
  if (to_skip > 0 && !header.has_several_scans) to_skip -= skip_rows_(self, to_skip);
  for (; to_skip > 0; --to_skip) {
    if (read_rows_(self, &data, 1) != 1) return false;
  }
  for (int y = 0; y < window.y.size();) {
    std::uint8_t* rows[kRowsAtOnce];
    const int count = std::min(kRowsAtOnce, window.y.size() - y);
    for (int i = 0; i < count; ++i) rows[i] = data + (y + i) * stride_bytes;
    const unsigned done = read_rows_(self, rows, count);
    if (done == 0) return false;
    y += static_cast<int>(done);
  }
  run.result = {data + (window.x.begin - left) * kPixelBytes,
                static_cast<std::ptrdiff_t>(stride_bytes), window.x.size(), window.y.size()};
  return true;
}

void Libjpeg::check(read::ByteView file, const JpegHeader& header) const {
  Run run(*this, file);
  if (!create(run) || !start(run, header, abi::kRgbxColourSpace)) throw Unusual(kFindsFault);
}

Pixels Libjpeg::decode(read::ByteView file, const JpegHeader& header, Window window,
                       read::Buffer& into) const {
  Run run(*this, file);
  if (!create(run) || !start(run, header, abi::kRgbxColourSpace)) throw Unusual(kFindsFault);
  use_our_scan(run, file, header);
  if (!decode_rows(run, header, window, into)) throw Unusual(kFindsFault);
  return run.result;
}

void Libjpeg::decode_whole(read::ByteView file, const JpegHeader& header,
                           const Raster& into) const {
  const bool is_grey = header.is_grey && into.pixel_bytes == 1;
  into.require(header.size, is_grey ? 1 : kPixelBytes);
  Run run(*this, file);
  const int colour_space = is_grey ? abi::kGreyColourSpace : abi::kRgbxColourSpace;
  if (!create(run) || !start(run, header, colour_space)) throw Unusual(kFindsFault);
  use_our_scan(run, file, header);
  if (!read_rows(run, into.rows, into.height)) throw Unusual(kFindsFault);
}

}  // namespace fastloader::image
