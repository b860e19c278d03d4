#include "random/mersenne.h"

namespace fastloader {
namespace {

std::uint32_t folded(std::uint32_t word) { return word ^ (word >> 30); }

}  // namespace

Mersenne Mersenne::seeded_as_torch(std::uint64_t seed) {
  Mersenne made;
  made.words[0] = static_cast<std::uint32_t>(seed);  // torch drops the upper half.
  for (std::uint32_t i = 1; i < kWords; ++i) {
    made.words[i] = 1812433253 * folded(made.words[i - 1]) + i;
  }
  return made;
}

// The authors' seeding by an array, here of the seed's one or two words.
Mersenne Mersenne::seeded_as_python(std::uint64_t seed) {
  Mersenne made = seeded_as_torch(19650218);
  auto& words = made.words;
  const std::uint32_t key_words = seed >> 32 ? 2 : 1;
  std::uint32_t at = 1;
  const auto stir = [&](std::uint32_t factor, std::uint32_t addend) {
    words[at] = (words[at] ^ (folded(words[at - 1]) * factor)) + addend;
    if (++at < kWords) return;
    words[0] = words[kWords - 1];
    at = 1;
  };
  for (std::uint32_t round = 0; round < kWords; ++round) {
    const std::uint32_t part = round % key_words;
    stir(1664525, static_cast<std::uint32_t>(seed >> (32 * part)) + part);
  }
  for (std::uint32_t round = 1; round < kWords; ++round) stir(1566083941, 0 - at);
  words[0] = 0x80000000;
  return made;
}

void Mersenne::twist() {
  for (std::uint32_t i = 0; i < kWords; ++i) {
    const std::uint32_t joined = (words[i] & 0x80000000) | (words[(i + 1) % kWords] & 0x7fffffff);
    words[i] = words[(i + 397) % kWords] ^ (joined >> 1) ^ (joined & 1 ? 0x9908b0df : 0);
  }
  index = 0;
}

double Generators::python_unit() {
  const std::uint64_t high = python.next() >> 5;
  return static_cast<double>(high << 26 | python.next() >> 6) * 0x1p-53;
}

std::int64_t Generators::python_below(std::int64_t count) {
  int unused_bits = 32;
  while (count >> (32 - unused_bits)) --unused_bits;
  for (;;) {
    if (const std::int64_t value = python.next() >> unused_bits; value < count) return value;
  }
}

}  // namespace fastloader
