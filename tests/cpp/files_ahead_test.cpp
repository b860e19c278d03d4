// Threads take a batch's files in any order, pass some over, and stop at any point.
#include "storage/files_ahead.h"

#include <filesystem>
#include <fstream>
#include <random>

#include "read_test_kit.h"

using namespace fastloader;
using read::test::require;

namespace {

constexpr std::size_t kFiles = 200, kMissing = 77;

void take_some(read::BatchFiles& files, const std::vector<std::string>& paths, unsigned seed) {
  std::mt19937 luck(seed);
  const std::size_t end = luck() % paths.size(), longest_step = 1 + luck() % 80;
  for (std::size_t number = 0; number < end; number += 1 + luck() % longest_step) {
    if (const os::Descriptor file = files.take(paths[number])) {
      std::byte first{};
      require(number != kMissing && os::read_at(file.number(), 0, &first, 1) == 1, "a file");
      require(first == static_cast<std::byte>(number), "the file that was asked for");
    }
  }
}

}  // namespace

int main() {
  const auto folder =
      std::filesystem::temp_directory_path() / ("files-ahead-" + std::to_string(os::process_id()));
  std::filesystem::create_directory(folder);
  std::vector<std::string> paths;
  for (std::size_t number = 0; number < kFiles; ++number) {
    paths.push_back((folder / std::to_string(number)).string());
    if (number != kMissing)
      std::ofstream(paths.back(), std::ios::binary).put(static_cast<char>(number));
  }
  const int first_free = os::open_to_read(paths[0]).number();
  std::size_t taken = 0;
  {
    read::DrivePace pace;
    std::unique_ptr<read::FilesAhead> next;
    const auto list = [&] { return paths; };
    for (int round = 0; round < read::test::scaled(20); ++round) {
      while (!pace.is_slow()) pace.note(1);
      read::BatchFiles files(list, list, next, pace);
      std::thread helper([&] { take_some(files, paths, 2 * round); });
      take_some(files, paths, 2 * round + 1);
      helper.join();
      taken += files.taken();
    }
  }
  require(taken > 0, "files are handed over");
  for (int number = first_free; number < first_free + 200; ++number) {
    require(!os::is_own_descriptor(number), "no file stays open");
  }
  std::filesystem::remove_all(folder);
}
