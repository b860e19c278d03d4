// The generator behind both torch's CPU draws and Python's `random`, and their ways to use it.
#pragma once

#include <array>
#include <cstdint>

namespace fastloader {

// MT19937. The standard library's has no access to its state.
struct Mersenne {
  static constexpr std::uint32_t kWords = 624;

  static Mersenne seeded_as_torch(std::uint64_t seed);
  static Mersenne seeded_as_python(std::uint64_t seed);

  std::uint32_t next() {
    if (index >= kWords) twist();
    ++drawn;
    std::uint32_t word = words[index++];
    word ^= word >> 11;
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    return last = word ^ (word >> 18);
  }
  void twist();

  std::array<std::uint32_t, kWords> words{};
  std::uint32_t index = kWords;
  std::uint64_t drawn = 0;  // Words, since it was seeded or loaded.
  std::uint32_t last = 0;   // The latest of those.
};

// The two global generators of a Python process that transforms draw from.
struct Generators {
  // torch.rand(1) and torch.randint(0, count, ...), for a count under 2^28.
  float torch_unit() { return static_cast<float>(torch.next() & 0xffffff) * 0x1p-24f; }
  std::int64_t torch_below(std::int64_t count) { return torch.next() % count; }
  // random.random() and random.randrange(count), for a count under 2^32.
  double python_unit();
  std::int64_t python_below(std::int64_t count);

  Mersenne torch, python;
};

}  // namespace fastloader
