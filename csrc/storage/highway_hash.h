// HighwayHash-64, the checksum of ArrayRecord's chunks and of staged blocks.
//
// Written from the algorithm's description, because no maintained wheel offers it to C++ threads:
// array_record links it privately, and highwayhash-cffi had its last release in 2020.
#pragma once

#include <array>
#include <cstdint>

#include "storage/bytes.h"

namespace fastloader::read {

class HighwayHash {
 public:
  using Lanes = std::array<std::uint64_t, 4>;
  struct State {
    Lanes v0, v1, mul0, mul1;
  };

  // `vectorize` is for tests: both implementations give the same values.
  explicit HighwayHash(const Lanes& key, bool vectorize = true);

  HighwayHash& add(ByteView bytes);
  std::uint64_t value() const;

  // One hash is a chain of dependent instructions, so this many take little longer than one.
  static constexpr std::size_t kTogether = 4;
  // Adds bytes[i] to *hashes[i], for up to kTogether different hashes.
  static void add_together(HighwayHash* const* hashes, const ByteView* bytes, std::size_t count);

 private:
  static constexpr std::size_t kPacketBytes = 32;

  void absorb(State& state, const std::byte* bytes, std::size_t packets) const;

  State state_;
  bool is_vectorized_ = false;
  std::array<std::byte, kPacketBytes> partial_{};
  std::size_t partial_bytes_ = 0;
};

}  // namespace fastloader::read
