#include "storage/files_ahead.h"

#include <algorithm>
#include <system_error>

#include "os/private_descriptors.h"

namespace fastloader::read {
namespace {

constexpr std::size_t kLeastInFlight = 4, kMostInFlight = 32;
// Of a larger file, a sample may need only a part.
constexpr std::uint64_t kLargestReadAheadBytes = 8 << 20;
constexpr std::size_t kPieceBytes = 128 << 10;  // Linux may ignore advice beyond this.

std::atomic<std::size_t> live_plans{0};

std::size_t share_of_descriptors() {
  const std::size_t allowed = os::open_files_allowed();
  return std::clamp(allowed / ++live_plans, std::min(allowed, kLeastInFlight), kMostInFlight);
}

}  // namespace

void DrivePace::note(double waited_s) {
  score_ = std::clamp(score_ + (waited_s >= kSlowS ? 1 : -1), 0, kTopScore);
}

FilesAhead::FilesAhead(std::vector<std::string> paths, bool holds, DrivePace& pace)
    : holds_(holds), pace_(pace), window_(share_of_descriptors()) {
  for (std::string& path : paths) entries_.push_back({std::move(path)});
  threads_.reserve(window_);
  try {
    while (threads_.size() < std::min(window_, entries_.size())) {
      threads_.emplace_back([this] { run(); });
    }
  } catch (const std::system_error&) {
    // Fewer threads will do, or none.
  }
}

FilesAhead::~FilesAhead() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_room_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  --live_plans;
}

void FilesAhead::run() {
  os::block_signals();
  if (!holds_ && !os::use_private_descriptors()) return;
  std::unique_lock lock(mutex_);
  for (;;) {
    const auto is_over = [&] { return is_stopping_ || next_ == entries_.size(); };
    has_room_.wait(lock, [&] { return is_over() || !holds_ || next_ < furthest_ + window_; });
    if (is_over()) return;
    const std::size_t place = next_++;
    Entry& entry = entries_[place];
    if (next_ < furthest_ + window_) has_room_.notify_one();
    lock.unlock();
    os::Descriptor file = open_and_read(entry.path);
    if (!holds_) file = {};
    lock.lock();
    entry.is_done = true;
    if (place >= first_ || !entry.is_wanted) entry.file = std::move(file);
    has_file_.notify_all();
  }
}

os::Descriptor FilesAhead::open_and_read(const std::string& path) try {
  const double start_s = os::monotonic_s();
  // A pipe or a device has no size. To open one would be more than a wasted read.
  const auto status = path.find('\0') == path.npos ? os::status_of(path) : std::nullopt;
  os::Descriptor file = status && status->size_bytes ? os::open_to_read(path) : os::Descriptor();
  if (!file) return {};
  const std::uint64_t size_bytes =
      status->size_bytes <= kLargestReadAheadBytes ? status->size_bytes : 1;
  // Where the system takes advice, it reads without a copy, and one byte shows how long that takes.
  std::vector<std::byte> piece(os::kTakesAdvice ? 1
                                                : std::min<std::uint64_t>(size_bytes, kPieceBytes));
  for (std::uint64_t offset = 0; offset < size_bytes && !is_stopping_; offset += kPieceBytes) {
    os::will_read(file.number(), offset, kPieceBytes);
    if (offset == 0 || !os::kTakesAdvice)
      os::read_at(file.number(), offset, piece.data(), piece.size());
    if (offset == 0) pace_.note(os::monotonic_s() - start_s);
  }
  return file;
} catch (const std::exception&) {
  return {};
}

bool FilesAhead::has_begun_all() {
  if (pid_ != os::process_id()) return false;
  const std::lock_guard lock(mutex_);
  return next_ == entries_.size();
}

os::Descriptor FilesAhead::take(const std::string& path) {
  if (!holds_ || threads_.empty() || pid_ != os::process_id()) return {};  // A fork has no threads.
  std::vector<os::Descriptor> passed_over;  // They are closed after the lock has been released.
  std::unique_lock lock(mutex_);
  const auto entry = std::find_if(entries_.begin() + first_, entries_.end(),
                                  [&](const Entry& it) { return it.is_wanted && it.path == path; });
  if (entry == entries_.end()) return {};
  entry->is_wanted = false;
  furthest_ = std::max<std::size_t>(furthest_, entry - entries_.begin() + 1);
  for (; first_ + window_ < furthest_; ++first_) {
    Entry& old = entries_[first_];
    if (old.is_wanted) passed_over.push_back(std::move(old.file));
    if (first_ == next_) entries_[next_++].is_done = true;
  }
  has_room_.notify_one();
  has_file_.notify_all();
  has_file_.wait(lock, [&] { return entry->is_done; });
  taken_ += static_cast<bool>(entry->file);
  return std::move(entry->file);
}

os::Descriptor FilesAhead::take_if_current(const std::string& path) try {
  os::Descriptor file = take(path);
  const auto named = file ? os::status_of(path) : std::nullopt;
  if (!named) return {};
  const os::FileStatus held = os::status_of(file.number());
  const bool is_same = named->device == held.device && named->inode == held.inode &&
                       named->size_bytes == held.size_bytes &&
                       named->written_ns == held.written_ns && named->changed_ns == held.changed_ns;
  return is_same ? std::move(file) : os::Descriptor();
} catch (const std::system_error&) {
  return {};
}

os::Descriptor BatchFiles::take(const std::string& path) {
  std::unique_lock lock(mutex_);
  if (!ahead_) {
    if (!pace.is_slow()) return {};
    std::vector<std::string> paths = list_();
    paths.erase(paths.begin(), std::find(paths.begin(), paths.end(), path));
    ahead_ = std::make_unique<FilesAhead>(std::move(paths), /*holds=*/true, pace);
  }
  if (!next_ && pace.is_slow() && ahead_->has_begun_all()) {
    if (auto paths = list_next_(); !paths.empty()) {
      next_ = std::make_unique<FilesAhead>(std::move(paths), /*holds=*/true, pace);
    }
  }
  lock.unlock();
  return ahead_->take(path);
}

}  // namespace fastloader::read
