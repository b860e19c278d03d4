// Collects reads, so that each storage gets many in one call, with neighbours merged.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "storage/counters.h"
#include "storage/storage.h"

namespace fastloader::read {

// One version of a file. What it points to must outlive its reads.
struct File {
  Storage* storage = nullptr;
  const std::string* name = nullptr;
  Version version = kAbsent;
  std::uint64_t size_bytes = 0;  // If not zero, any other size is an error.
};

// What an error calls some bytes, where the file's name says too little.
class Subject {
 public:
  virtual ~Subject() = default;
  virtual std::string describe() const = 0;
};

// For one thread. Its buffers are kept for the thread's next one, because the first touch of fresh
// memory costs more than a read into it.
class ReadBatch {
 public:
  // How much is worth reading before it is used. Nearby, it should stay in the processor's cache;
  // far away, it should hold as many requests as it can.
  static constexpr std::size_t round_bytes(bool is_slow) { return is_slow ? 64 << 20 : 512 << 10; }

  explicit ReadBatch(Counters* counters);
  ReadBatch(const ReadBatch&) = delete;
  ~ReadBatch();

  // With `into` null the batch finds room. Both return a number for bytes().
  std::size_t add(const File& file, std::uint64_t offset, std::size_t size_bytes, std::byte* into,
                  const Subject* subject = nullptr);
  std::size_t add_whole(const File& file, std::size_t most_bytes, const Subject* subject);
  // Runs in the next flush(), after the reads and the actions before it. It may not add more.
  void then(std::function<void()> action);
  // These two last until the end of the next flush(). Only actions may call bytes().
  std::byte* scratch(std::size_t size_bytes) { return next_buffer().resize(size_bytes); }
  ByteView bytes(std::size_t number) const;

  void flush();
  bool is_full() const { return pending_bytes_ >= round_bytes(has_slow_); }

 private:
  struct Range;
  struct Lists;
  static std::vector<std::unique_ptr<Lists>>& spare_lists();

  Buffer& next_buffer();
  void merge();
  void read(std::size_t first, std::size_t end);

  Counters* counters_;
  std::unique_ptr<Lists> lists_;
  std::size_t pending_bytes_ = 0, buffers_used_ = 0;
  bool has_slow_ = false;
};

}  // namespace fastloader::read
