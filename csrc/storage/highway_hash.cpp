#include "storage/highway_hash.h"

#include <algorithm>
#include "os/compiler.h"

#if defined(FASTLOADER_X86)
#include <immintrin.h>
#endif

namespace fastloader::read {
namespace {

using Lanes = HighwayHash::Lanes;
using State = HighwayHash::State;

std::uint64_t swap_halves(std::uint64_t lane) { return lane >> 32 | lane << 32; }

// The byte shuffle that spreads the well-mixed middle bytes of the products of two lanes.
void add_zipped(const std::uint64_t* from, std::uint64_t* to) {
  const auto byte = [from](int source, int target) {
    return (from[source / 8] >> 8 * (source % 8) & 0xff) << 8 * target;
  };
  to[0] += byte(3, 0) | byte(12, 1) | byte(2, 2) | byte(5, 3) | byte(14, 4) | byte(1, 5) |
           byte(15, 6) | byte(0, 7);
  to[1] += byte(11, 0) | byte(4, 1) | byte(10, 2) | byte(13, 3) | byte(9, 4) | byte(6, 5) |
           byte(8, 6) | byte(7, 7);
}

void update(State& state, const Lanes& packet) {
  for (int i = 0; i < 4; ++i) {
    state.v1[i] += state.mul0[i] + packet[i];
    state.mul0[i] ^= (state.v1[i] & 0xffffffff) * (state.v0[i] >> 32);
    state.v0[i] += state.mul1[i];
    state.mul1[i] ^= (state.v0[i] & 0xffffffff) * (state.v1[i] >> 32);
  }
  for (const int i : {0, 2}) add_zipped(&state.v1[i], &state.v0[i]);
  for (const int i : {0, 2}) add_zipped(&state.v0[i], &state.v1[i]);
}

void absorb_portably(State& shared, const std::byte* bytes, std::size_t packets) {
  State state = shared;  // A local cannot alias the input, so it stays in registers.
  for (; packets > 0; --packets, bytes += 32) {
    Lanes packet;
    for (int i = 0; i < 4; ++i) packet[i] = load_little<std::uint64_t>(bytes + 8 * i);
    update(state, packet);
  }
  shared = state;
}

#if defined(FASTLOADER_X86)
template <std::size_t kStreams>
FASTLOADER_TARGET("avx2")
void absorb_avx2(State* const* states, const std::byte* const* bytes, std::size_t packets) {
  const auto at = [](Lanes& lanes) { return reinterpret_cast<__m256i*>(lanes.data()); };
  const __m256i zip = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(3, 12, 2, 5, 14, 1, 15, 0, 11, 4, 10, 13, 9, 6, 8, 7));
  __m256i v0[kStreams], v1[kStreams], mul0[kStreams], mul1[kStreams];
  for (std::size_t s = 0; s < kStreams; ++s) {
    v0[s] = _mm256_loadu_si256(at(states[s]->v0));
    v1[s] = _mm256_loadu_si256(at(states[s]->v1));
    mul0[s] = _mm256_loadu_si256(at(states[s]->mul0));
    mul1[s] = _mm256_loadu_si256(at(states[s]->mul1));
  }
  for (std::size_t i = 0; i < packets; ++i) {
#pragma GCC unroll 4
    for (std::size_t s = 0; s < kStreams; ++s) {
      const __m256i packet = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes[s]) + i);
      v1[s] = _mm256_add_epi64(v1[s], _mm256_add_epi64(mul0[s], packet));
      mul0[s] = _mm256_xor_si256(mul0[s], _mm256_mul_epu32(v1[s], _mm256_srli_epi64(v0[s], 32)));
      v0[s] = _mm256_add_epi64(v0[s], mul1[s]);
      mul1[s] = _mm256_xor_si256(mul1[s], _mm256_mul_epu32(v0[s], _mm256_srli_epi64(v1[s], 32)));
      v0[s] = _mm256_add_epi64(v0[s], _mm256_shuffle_epi8(v1[s], zip));
      v1[s] = _mm256_add_epi64(v1[s], _mm256_shuffle_epi8(v0[s], zip));
    }
  }
  for (std::size_t s = 0; s < kStreams; ++s) {
    _mm256_storeu_si256(at(states[s]->v0), v0[s]);
    _mm256_storeu_si256(at(states[s]->v1), v1[s]);
    _mm256_storeu_si256(at(states[s]->mul0), mul0[s]);
    _mm256_storeu_si256(at(states[s]->mul1), mul1[s]);
  }
}
#endif

void absorb_all([[maybe_unused]] bool is_vectorized, State* const* states,
                const std::byte* const* bytes, std::size_t streams, std::size_t packets) {
#if defined(FASTLOADER_X86)
  constexpr std::array kLoops{absorb_avx2<1>, absorb_avx2<2>, absorb_avx2<3>, absorb_avx2<4>};
  static_assert(kLoops.size() == HighwayHash::kTogether);
  if (is_vectorized) return kLoops[streams - 1](states, bytes, packets);
#endif
  for (std::size_t s = 0; s < streams; ++s) absorb_portably(*states[s], bytes[s], packets);
}

}  // namespace

HighwayHash::HighwayHash(const Lanes& key, [[maybe_unused]] bool vectorize) {
#if defined(FASTLOADER_X86)
  is_vectorized_ = vectorize && os::has_avx2();
#endif
  state_.mul0 = {0xdbe6d5d5fe4cce2f, 0xa4093822299f31d0, 0x13198a2e03707344, 0x243f6a8885a308d3};
  state_.mul1 = {0x3bd39e10cb0ef593, 0xc0acf169b5f18a8c, 0xbe5466cf34e90c6c, 0x452821e638d01377};
  for (int i = 0; i < 4; ++i) {
    state_.v0[i] = state_.mul0[i] ^ key[i];
    state_.v1[i] = state_.mul1[i] ^ swap_halves(key[i]);
  }
}

void HighwayHash::absorb(State& state, const std::byte* bytes, std::size_t packets) const {
  State* const only = &state;
  absorb_all(is_vectorized_, &only, &bytes, 1, packets);
}

void HighwayHash::add_together(HighwayHash* const* hashes, const ByteView* bytes,
                               std::size_t count) {
  if (count == 0) return;
  State* states[kTogether];
  const std::byte* next[kTogether];
  std::size_t packets = SIZE_MAX;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t lacking = (kPacketBytes - hashes[i]->partial_bytes_) % kPacketBytes;
    const std::size_t first_bytes = std::min(bytes[i].size, lacking);
    states[i] = &hashes[i]->add({bytes[i].data, first_bytes}).state_;
    next[i] = bytes[i].data + first_bytes;
    packets = std::min(packets, (bytes[i].size - first_bytes) / kPacketBytes);
  }
  absorb_all(hashes[0]->is_vectorized_, states, next, count, packets);
  for (std::size_t i = 0; i < count; ++i) {
    const std::byte* rest = next[i] + packets * kPacketBytes;
    hashes[i]->add({rest, static_cast<std::size_t>(bytes[i].data + bytes[i].size - rest)});
  }
}

HighwayHash& HighwayHash::add(ByteView bytes) {
  const std::byte* next = bytes.data;
  std::size_t left = bytes.size;
  if (partial_bytes_ > 0) {
    const std::size_t taken = std::min(left, kPacketBytes - partial_bytes_);
    std::copy_n(next, taken, partial_.data() + partial_bytes_);
    partial_bytes_ += taken;
    if (partial_bytes_ < kPacketBytes) return *this;
    absorb(state_, partial_.data(), 1);
    next += taken;
    left -= taken;
  }
  absorb(state_, next, left / kPacketBytes);
  partial_bytes_ = left % kPacketBytes;
  std::copy_n(next + (left - partial_bytes_), partial_bytes_, partial_.data());
  return *this;
}

std::uint64_t HighwayHash::value() const {
  State state = state_;
  if (const std::size_t size = partial_bytes_; size > 0) {
    const auto rotate = [size](std::uint32_t half) -> std::uint64_t {
      return static_cast<std::uint32_t>(half << size | half >> (32 - size));
    };
    for (int i = 0; i < 4; ++i) {
      state.v0[i] += (std::uint64_t{size} << 32) + size;
      state.v1[i] = rotate(state.v1[i] >> 32) << 32 | rotate(state.v1[i] & 0xffffffff);
    }
    std::array<std::byte, kPacketBytes> packet{};
    const std::size_t words_bytes = size & ~std::size_t{3}, odd_bytes = size & 3;
    std::copy_n(partial_.data(), words_bytes, packet.data());
    if (size >= 16) {
      std::copy_n(partial_.data() + size - 4, 4, packet.data() + 28);
    } else if (odd_bytes > 0) {
      packet[16] = partial_[words_bytes];
      packet[17] = partial_[words_bytes + odd_bytes / 2];
      packet[18] = partial_[size - 1];
    }
    absorb(state, packet.data(), 1);
  }
  for (int round = 0; round < 4; ++round) {
    const Lanes& v0 = state.v0;
    update(state, {swap_halves(v0[2]), swap_halves(v0[3]), swap_halves(v0[0]), swap_halves(v0[1])});
  }
  return state.v0[0] + state.v1[0] + state.mul0[0] + state.mul1[0];
}

}  // namespace fastloader::read
