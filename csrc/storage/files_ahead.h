// Opens and reads the files of a batch on many threads, for a drive where each takes a round trip.
//
// What it hands over is a descriptor and never bytes, so its taker still reads the file itself. A
// file that fails here is not handed over, so its taker meets the error.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "os/os.h"

namespace fastloader::read {

// Whether the latest files were slow to give their first bytes. Threads may share one.
class DrivePace {
 public:
  static constexpr double kSlowS = 0.0005;

  void note(double waited_s);
  bool is_slow() const { return score_ >= kSlowScore; }

 private:
  // One slow file proves nothing, since its thread may have lost its CPU meanwhile.
  static constexpr int kSlowScore = 3, kTopScore = 8;
  std::atomic<int> score_{0};
};

class FilesAhead {
 public:
  // The paths come in the order of need. Unless it `holds` the files for take(), it closes each at
  // once, which helps only where the drive has a cache. `pace` must outlive it.
  FilesAhead(std::vector<std::string> paths, bool holds, DrivePace& pace);
  FilesAhead(const FilesAhead&) = delete;
  // Waits for the calls that are under way, and leaves no thread and no open file.
  ~FilesAhead();

  // Waits for that file if it is planned. Empty if the caller has to open it.
  os::Descriptor take(const std::string& path);
  // Likewise, and empty if the path has come to name another file since it was opened.
  os::Descriptor take_if_current(const std::string& path);

  std::size_t taken() const { return taken_; }
  bool has_begun_all();

 private:
  struct Entry {
    std::string path;
    os::Descriptor file{};
    bool is_done = false, is_wanted = true;
  };

  void run();
  os::Descriptor open_and_read(const std::string& path);

  std::vector<Entry> entries_;
  const bool holds_;
  DrivePace& pace_;
  // Files are opened this far beyond the furthest one taken, and closed this far behind it.
  const std::size_t window_;
  const int pid_ = os::process_id();
  std::mutex mutex_;  // It guards the entries, but for their paths, and these three places.
  std::size_t first_ = 0, furthest_ = 0, next_ = 0;
  std::condition_variable has_room_, has_file_;
  std::atomic<bool> is_stopping_{false};
  std::atomic<std::size_t> taken_{0};
  std::vector<std::thread> threads_;
};

// Reads the rest of a batch's files ahead, from when the drive is found to be slow, and then begins
// on those of the worker's next batch.
class BatchFiles {
 public:
  using List = std::function<std::vector<std::string>()>;

  // It takes over what the last batch left in `next`. `list_next` gives none until that is known.
  BatchFiles(List list, List list_next, std::unique_ptr<FilesAhead>& next, DrivePace& drive)
      : pace(drive),
        list_(std::move(list)),
        list_next_(std::move(list_next)),
        ahead_(std::move(next)),
        next_(next) {}

  // Empty if the caller has to open the file. It then tells `pace` how long that took.
  os::Descriptor take(const std::string& path);
  std::size_t taken() const { return ahead_ ? ahead_->taken() : 0; }

  DrivePace& pace;

 private:
  List list_, list_next_;
  std::mutex mutex_;
  std::unique_ptr<FilesAhead> ahead_;
  std::unique_ptr<FilesAhead>& next_;
};

}  // namespace fastloader::read
