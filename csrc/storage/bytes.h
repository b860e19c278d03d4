// Small things that all of the read engine shares.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string_view>

#include "storage/errors.h"

namespace fastloader::read {

// The most that one chunk may decode to. HDF5 before 2.0 has the same limit.
constexpr std::size_t kMaxChunkBytes = std::size_t{4} << 30;

// The most that a thread keeps in one buffer between reads.
constexpr std::size_t kKeptBufferBytes = std::size_t{64} << 20;

inline bool is_set(const std::atomic<bool>* flag) {
  return flag && flag->load(std::memory_order_relaxed);
}

struct ByteView {
  const std::byte* data = nullptr;
  std::size_t size = 0;
};

// Unlike a vector, it does not touch the memory that it gets, and resizing loses the contents.
class Buffer {
 public:
  std::byte* resize(std::size_t size_bytes) {
    if (size_bytes > capacity_ || !data_) {
      *this = {};
      // The slack spares a new block for each chunk that is a little larger than the last.
      const std::size_t capacity = size_bytes + size_bytes / 8;
      data_.reset(new std::byte[capacity]);
      capacity_ = capacity;
    }
    size_ = size_bytes;
    return data_.get();
  }
  // For buffers that are kept between reads: one outsize chunk must not stay in memory for good.
  void release_if_large() {
    if (capacity_ > kKeptBufferBytes) *this = {};
  }
  std::byte* data() const { return data_.get(); }
  std::size_t size() const { return size_; }
  std::size_t capacity() const { return capacity_; }
  ByteView view() const { return {data_.get(), size_}; }

 private:
  std::unique_ptr<std::byte[]> data_;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

template <class Integer>
Integer load_little(const std::byte* bytes) {
  Integer value = 0;
  for (std::size_t i = 0; i < sizeof(Integer); ++i)
    value |= static_cast<Integer>(bytes[i]) << 8 * i;
  return value;
}

template <class Integer>
Integer load_big(const std::byte* bytes, std::size_t size_bytes = sizeof(Integer)) {
  Integer value = 0;
  for (std::size_t i = 0; i < size_bytes; ++i) value = value << 8 | Integer(bytes[i]);
  return value;
}

// Folds a value into a hash, with the finaliser of SplitMix64. The same in every process.
inline std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  const auto scramble = [](std::uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  };
  return scramble(scramble(hash + 0x9e3779b97f4a7c15) ^ value);
}

inline std::uint64_t mix(std::uint64_t hash, std::string_view text) {
  for (const char letter : text) hash = mix(hash, static_cast<std::uint64_t>(letter));
  return hash;
}

}  // namespace fastloader::read
