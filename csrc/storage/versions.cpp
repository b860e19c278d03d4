#include "storage/versions.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <system_error>
#include <thread>

namespace fastloader::read {
namespace {

// A settled version is odd. An unsettled one has the top half of that, then the microsecond of the
// look, then this mark.
constexpr Version kUnsettledMark = 0xfe, kMarkMask = 0xff, kStampsMask = ~Version{0} << 32;

constexpr std::int64_t kMillisecondNs = 1'000'000, kSecondNs = 1000 * kMillisecondNs;
// FAT counts in steps of two seconds, and a server's clock may be a little behind ours.
constexpr std::int64_t kWholeSecondsDoubtNs = 3 * kSecondNs;
// A stamp that is further ahead was set by hand, and the next write will change it.
constexpr std::int64_t kFurthestAheadNs = 10 * kSecondNs;
constexpr std::int64_t kLongestWaitNs = 20 * kMillisecondNs;

// The step of the clock that made a stamp, as far as its digits show.
std::int64_t step_of(std::uint64_t stamp_ns) {
  if (stamp_ns % kSecondNs == 0) return kWholeSecondsDoubtNs;
  std::int64_t step_ns = 1;
  while (stamp_ns % (10 * step_ns) == 0) step_ns *= 10;
  return step_ns;
}

// How long a write may still get one of the stamps that the file has now.
std::int64_t time_to_settle_ns(const os::FileStatus& status) {
  const std::uint64_t now_ns = os::file_clock_ns();
  std::int64_t left_ns = 0;
  for (const std::uint64_t stamp_ns : {status.written_ns, status.changed_ns}) {
    const auto age_ns = static_cast<std::int64_t>(now_ns - stamp_ns);
    if (age_ns < kWholeSecondsDoubtNs && age_ns > -kFurthestAheadNs) {
      left_ns = std::max(left_ns, step_of(stamp_ns) - age_ns);
    }
  }
  return left_ns;
}

bool has_settled(const std::string& path, const os::FileStatus& status, bool may_wait) {
  const std::int64_t left_ns = time_to_settle_ns(status);
  if (left_ns == 0) return true;
  if (step_of(status.changed_ns) < kMillisecondNs && os::stamps_every_write(path)) return true;
  if (!may_wait || left_ns > kLongestWaitNs) return false;
  for (std::int64_t waited_ns = 0; waited_ns < 2 * kLongestWaitNs; waited_ns += kMillisecondNs) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (time_to_settle_ns(status) == 0) return true;
  }
  return false;
}

// Whether looks in quick succession find more inode numbers than one replacement would explain.
bool does_inode_vary(const std::string& path) try {
  constexpr int kRounds = 16;
  int changes = -1;
  std::optional<os::FileStatus> last;
  for (int round = 0; round < kRounds && changes < 2; ++round) {
    const auto by_path = os::status_of(path);
    const os::Descriptor file = os::open_to_read(path);
    if (!by_path || !file) return false;
    for (const os::FileStatus& now : {*by_path, os::status_of(file.number())}) {
      if (last && now.changed_ns != last->changed_ns) return false;
      changes += !last || now.inode != last->inode;
      last = now;
    }
  }
  return changes >= 2;
} catch (const std::system_error&) {
  return false;
}

// Only the inode number tells a file from one with equal stamps that has taken its place. But some
// drives make those numbers up as they go. Both tables hold hints that guard no other memory.
constexpr std::size_t kRecentFiles = 1024, kMostDrives = 64;
struct RecentFile {
  std::atomic<std::uint64_t> stamps, inode;
};
RecentFile recent_files[kRecentFiles];
std::atomic<std::uint64_t> drives_without_inodes[kMostDrives];  // Filled from the start.

bool has_lasting_inode(const std::string& path, const os::FileStatus& status, Version stamps) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const std::uint64_t drive = mix(0, status.device) | 1;
  for (const auto& known : drives_without_inodes) {
    if (known.load(kRelaxed) == drive) return false;
    if (known.load(kRelaxed) == 0) break;
  }
  RecentFile& recent = recent_files[stamps % kRecentFiles];
  const bool was_seen = recent.stamps.load(kRelaxed) == stamps;
  if (was_seen && recent.inode.load(kRelaxed) == status.inode) return true;
  recent.stamps.store(stamps, kRelaxed);
  recent.inode.store(status.inode, kRelaxed);
  if (!was_seen || !does_inode_vary(path)) return true;
  for (auto& known : drives_without_inodes) {
    std::uint64_t found = 0;
    if (known.compare_exchange_strong(found, drive, kRelaxed) || found == drive) break;
  }
  return false;
}

}  // namespace

Version version_of(const std::string& path, const os::FileStatus& status, bool may_wait) {
  Version version = std::hash<std::string>{}(path);
  for (const auto part : {status.size_bytes, status.device, status.written_ns, status.changed_ns}) {
    version = mix(version, part);
  }
  if (has_lasting_inode(path, status, version)) version = mix(version, status.inode);
  if (has_settled(path, status, may_wait)) return version | 1;  // Never kAbsent or kAnyVersion.
  const auto look_us = static_cast<std::uint64_t>(os::monotonic_s() * 1e6);
  return (version & kStampsMask) | (look_us << 8 & ~kStampsMask) | kUnsettledMark;
}

bool is_settled(Version version) { return (version & kMarkMask) != kUnsettledMark; }

bool have_same_stamps(Version one, Version other) {
  if (is_settled(one) && is_settled(other)) return one == other;
  return ((one ^ other) & kStampsMask) == 0;
}

}  // namespace fastloader::read
