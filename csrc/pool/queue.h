// The two primitives of the pool. Both live in zeroed shared memory, so they hold no pointers.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "os/os.h"

namespace fastloader {

// Lets one waiter sleep until any of several parties has news. Ringing costs no system call while
// the waiter is awake. Sequentially consistent, so either the ringer sees `sleeping_` or the
// waiter sees the news.
class alignas(64) Doorbell {
 public:
  void ring() {
    ++rings_;
    if (sleeping_) os::wake_all(rings_);
  }

  // May return early. A negative timeout is no limit.
  template <class HasNews>
  void wait(double timeout_s, HasNews has_news) {
    const std::uint32_t seen = rings_;
    sleeping_ = true;
    if (!has_news()) os::wait_while(rings_, seen, timeout_s);
    sleeping_ = false;
  }

 private:
  os::Word rings_;
  std::atomic<bool> sleeping_;
};

// Records from one producer to one consumer. A record appears whole or not at all, so a producer
// may die at any point.
class RecordQueue {
 public:
  static constexpr std::size_t kCapacityBytes = 256 << 10;

  bool has_room(std::size_t record_bytes) const {
    return sizeof(std::uint64_t) + record_bytes <= kCapacityBytes - (tail_ - head_);
  }
  bool empty() const { return head_ == tail_; }

  [[nodiscard]] bool try_push(std::string_view record) {
    if (!has_room(record.size())) return false;
    const std::uint64_t size = record.size(), tail = tail_;
    write(tail, &size, sizeof size);
    write(tail + sizeof size, record.data(), size);
    tail_ = tail + sizeof size + size;  // Publishes the bytes to try_pop.
    return true;
  }

  [[nodiscard]] bool try_pop(std::string& record) {
    const std::uint64_t head = head_, available = tail_ - head;
    if (available == 0) return false;
    std::uint64_t size = 0;
    read(head, &size, sizeof size);
    if (available < sizeof size || available > kCapacityBytes || size > available - sizeof size) {
      throw std::runtime_error("a worker's queue is damaged: a record overruns it");
    }
    record.resize(size);
    read(head + sizeof size, record.data(), size);
    head_ = head + sizeof size + size;  // Lets try_push overwrite the bytes.
    return true;
  }

  // Only while the other side is gone.
  void clear() { head_ = tail_ = 0; }

 private:
  void write(std::uint64_t at, const void* source, std::size_t size) {
    const std::size_t start = at % kCapacityBytes, first = std::min(size, kCapacityBytes - start);
    std::memcpy(bytes_ + start, source, first);
    std::memcpy(bytes_, static_cast<const char*>(source) + first, size - first);
  }
  void read(std::uint64_t at, void* target, std::size_t size) const {
    const std::size_t start = at % kCapacityBytes, first = std::min(size, kCapacityBytes - start);
    std::memcpy(target, bytes_ + start, first);
    std::memcpy(static_cast<char*>(target) + first, bytes_, size - first);
  }

  alignas(64) std::atomic<std::uint64_t> head_;
  alignas(64) std::atomic<std::uint64_t> tail_;
  alignas(64) char bytes_[kCapacityBytes];
};

}  // namespace fastloader
