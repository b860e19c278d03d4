// HighwayHash-64, the checksum of ArrayRecord's chunks and of staged blocks.
#pragma once

#include <array>
#include <cstdint>

#include "read/bytes.h"

namespace fastloader::storage {

class HighwayHash {
 public:
  using Lanes = std::array<std::uint64_t, 4>;
  struct State {
    Lanes v0, v1, mul0, mul1;
  };

  // `vectorize` is for tests: both implementations give the same values.
  explicit HighwayHash(const Lanes& key, bool vectorize = true);

  HighwayHash& add(read::ByteView bytes);
  std::uint64_t value() const;

 private:
  static constexpr std::size_t kPacketBytes = 32;

  State state_;
  void (*absorb_)(State&, const std::byte*, std::size_t packets);
  std::array<std::byte, kPacketBytes> partial_{};
  std::size_t partial_bytes_ = 0;
};

}  // namespace fastloader::storage
