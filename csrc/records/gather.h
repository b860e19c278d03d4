// Collects the reads of a batch, so that a storage gets many in one call.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "read/counters.h"
#include "read/storage.h"

namespace fastloader::records {

struct OpenFile {
  read::Storage* storage = nullptr;
  const std::string* name = nullptr;
  read::Version version = read::kAbsent;
  // If set, offsets do not count the header that Riegeli puts at the start of every block.
  bool is_framed = false;
};

constexpr std::uint64_t kBlockBytes = 1 << 16;
constexpr std::uint64_t kBlockHeaderBytes = 24;
constexpr std::uint64_t kBlockPayloadBytes = kBlockBytes - kBlockHeaderBytes;

// For one thread.
class Gather {
 public:
  explicit Gather(read::Counters* counters) : counters_(counters) {}
  Gather(const Gather&) = delete;
  ~Gather();

  // `into` must stay valid until the next flush().
  void add(const OpenFile& file, std::uint64_t offset, std::size_t size_bytes, std::byte* into);
  // Runs in the next flush(), after the reads and the actions before it. It may not add more.
  void then(std::function<void()> action) { actions_.push_back(std::move(action)); }
  // Memory that lasts until the end of the next flush().
  std::byte* scratch(std::size_t size_bytes);

  void flush();
  // Local bytes are hashed or converted while they are still in the processor's cache.
  bool is_full() const { return pending_bytes_ >= (has_slow_ ? kSlowBytes : kLocalBytes); }

  static constexpr std::size_t kLocalBytes = std::size_t{512} << 10;
  static constexpr std::size_t kSlowBytes = std::size_t{64} << 20;

 private:
  read::Counters* counters_;
  std::vector<std::pair<read::Storage*, std::vector<read::Read>>> reads_;
  std::vector<std::function<void()>> actions_;
  std::size_t pending_bytes_ = 0;
  std::size_t scratch_used_ = 0;
  bool has_slow_ = false;
  std::vector<read::Buffer> scratch_ = std::exchange(kept_scratch(), {});

  static std::vector<read::Buffer>& kept_scratch();
};

}  // namespace fastloader::records
