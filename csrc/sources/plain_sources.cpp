#include "sources/plain_sources.h"

#include "os/os.h"
#include "storage/files_ahead.h"

namespace fastloader::read {
namespace {

constexpr std::uint64_t kMostFileBytes = std::uint64_t{1} << 30;
// A large file takes time to read on the fastest drive.
constexpr double kReadBytesPerS = 1e9;

struct UncachedFile {
  std::string path;
  os::Descriptor descriptor;
  std::byte* into;
  std::size_t size_bytes;
};

}  // namespace

void MemoryRows::fill(const BatchRequest& request) {
  std::byte* output = request.outputs.at(0);
  for (const std::int64_t index : request.indices) {
    check_index(index, rows_);
    std::memcpy(output, data_ + index * row_bytes_, row_bytes_);
    output += row_bytes_;
  }
}

std::string WholeFiles::file_of(std::int64_t index) const {
  if (index < 0 || index >= static_cast<std::int64_t>(paths_.size())) return {};
  const std::string path(paths_[index]);
  return os::is_relative(path) ? folder_ + "/" + path : path;
}

// The disk is asked for all the files that are not in memory before the first is waited for.
void WholeFiles::fill(const BatchRequest& request) {
  std::vector<UncachedFile> uncached;
  std::size_t opened = 0;
  double waited_s = -os::monotonic_s();
  std::byte* field = request.outputs.at(0);
  for (const std::int64_t index : request.indices) {
    check_index(index, static_cast<std::int64_t>(paths_.size()));
    const std::string path = file_of(index);
    naming_file(path, [&] {
      os::Descriptor file = request.files ? request.files->take(path) : os::Descriptor();
      if (!file && path.find('\0') == path.npos) {
        file = os::open_to_read(path);
        ++opened;
      }
      if (!file) throw ReadError("there is no such file");
      const std::uint64_t size_bytes = os::status_of(file.number()).size_bytes;
      if (size_bytes > kMostFileBytes) throw ReadError("it is larger than 1 GiB");
      waited_s -= static_cast<double>(size_bytes) / kReadBytesPerS;
      std::byte* const into = request.arena->allocate(size_bytes, field);
      if (os::read_cached_at(file.number(), 0, into, size_bytes) == size_bytes) return;
      os::will_read(file.number(), 0, size_bytes);
      uncached.push_back({path, std::move(file), into, size_bytes});
    });
    field += sizeof(VaryingValue);
  }
  for (const UncachedFile& file : uncached) {
    if (is_set(request.cancelled)) return;
    naming_file(file.path, [&] {
      if (os::read_at(file.descriptor.number(), 0, file.into, file.size_bytes) != file.size_bytes) {
        throw file_changed("the file changed while it was read");
      }
    });
  }
  if (request.files && opened == request.indices.size()) {
    request.files->pace.note((waited_s + os::monotonic_s()) / static_cast<double>(opened));
  }
}

}  // namespace fastloader::read
