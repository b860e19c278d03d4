// What GCC and Clang offer as built-ins, and MSVC by other names or not at all.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>
#include <type_traits>

#if defined(__x86_64__) || defined(_M_X64)
#define FASTLOADER_X86 1
#endif

#if defined(_MSC_VER)
#include <intrin.h>
#include <stdlib.h>
#endif

// Lets a function use instructions that the rest of the build may not. MSVC needs no leave.
#if defined(_MSC_VER) && !defined(__clang__)
#define FASTLOADER_TARGET(features)
#define FASTLOADER_INLINES_ALL
#else
#define FASTLOADER_TARGET(features) __attribute__((target(features)))
#define FASTLOADER_INLINES_ALL __attribute__((flatten))
#endif

namespace fastloader::os {

// Each sets `result`, unless the exact one does not fit it. These do without built-ins.
namespace portable {

struct Signed {
  bool is_negative;
  std::uint64_t size;

  template <class Integer>
  static Signed of(Integer value) {
    const auto bits = static_cast<std::uint64_t>(value);
    if constexpr (std::is_signed_v<Integer>) {
      if (value < 0) return {true, 0 - bits};
    }
    return {false, bits};
  }

  template <class Integer>
  bool overflows(Integer* result) const {
    using Limits = std::numeric_limits<Integer>;
    *result = static_cast<Integer>(is_negative ? 0 - size : size);
    return size > of(is_negative ? Limits::min() : Limits::max()).size;
  }
};

template <class A, class B, class Result>
bool product_overflows(A a, B b, Result* result) {
  const Signed x = Signed::of(a), y = Signed::of(b);
  if (x.size != 0 && y.size > UINT64_MAX / x.size) return true;
  return Signed{x.is_negative != y.is_negative, x.size * y.size}.overflows(result);
}

template <class A, class B, class Result>
bool sum_overflows(A a, B b, Result* result) {
  const Signed x = Signed::of(a), y = Signed::of(b);
  if (x.is_negative == y.is_negative) {
    return y.size > UINT64_MAX - x.size || Signed{x.is_negative, x.size + y.size}.overflows(result);
  }
  return (x.size > y.size ? Signed{x.is_negative, x.size - y.size}
                          : Signed{y.is_negative, y.size - x.size})
      .overflows(result);
}

}  // namespace portable

#if defined(_MSC_VER)

using portable::product_overflows, portable::sum_overflows;

inline std::uint16_t swap_bytes(std::uint16_t value) { return _byteswap_ushort(value); }
inline std::uint32_t swap_bytes(std::uint32_t value) { return _byteswap_ulong(value); }
inline std::uint64_t swap_bytes(std::uint64_t value) { return _byteswap_uint64(value); }

#ifdef FASTLOADER_X86
inline void prefetch(const void* at) { _mm_prefetch(static_cast<const char*>(at), _MM_HINT_T0); }

inline bool cpuid_has(int leaf, int word, int bit) {
  int words[4];
  __cpuid(words, 0);
  if (words[0] < leaf) return false;
  __cpuidex(words, leaf, 0);
  return (words[word] >> bit & 1) != 0;
}
inline bool has_sse42() {
  static const bool has = cpuid_has(1, 2, 20);
  return has;
}
inline bool has_avx2() {  // The system must also save the wide registers.
  static const bool has =
      cpuid_has(7, 1, 5) && cpuid_has(7, 1, 8) && cpuid_has(1, 2, 27) && (_xgetbv(0) & 6) == 6;
  return has;
}
#else
inline void prefetch(const void*) {}
#endif

#else

template <class A, class B, class Result>
bool product_overflows(A a, B b, Result* result) {
  return __builtin_mul_overflow(a, b, result);
}
template <class A, class B, class Result>
bool sum_overflows(A a, B b, Result* result) {
  return __builtin_add_overflow(a, b, result);
}

inline std::uint16_t swap_bytes(std::uint16_t value) { return __builtin_bswap16(value); }
inline std::uint32_t swap_bytes(std::uint32_t value) { return __builtin_bswap32(value); }
inline std::uint64_t swap_bytes(std::uint64_t value) { return __builtin_bswap64(value); }

inline void prefetch(const void* at) { __builtin_prefetch(at); }

#ifdef FASTLOADER_X86
inline bool has_sse42() { return __builtin_cpu_supports("sse4.2"); }
// The shifts of BMI2 came with it.
inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }
#endif

#endif

// Tests set it, to compare both builds of a kernel with the library on one machine.
inline std::atomic<bool> avoids_avx2{false};

// Runs plain loops, which the compiler builds a second time for AVX2 where there may be such.
#ifdef FASTLOADER_X86
inline bool uses_avx2() { return has_avx2() && !avoids_avx2.load(std::memory_order_relaxed); }

template <class Loops>
FASTLOADER_TARGET("avx2,bmi2")
FASTLOADER_INLINES_ALL auto run_as_avx2(const Loops& loops) {
  return loops();
}
template <class Loops>
auto run_widest(const Loops& loops) {
  return uses_avx2() ? run_as_avx2(loops) : loops();
}
#else
template <class Loops>
auto run_widest(const Loops& loops) {
  return loops();
}
#endif

}  // namespace fastloader::os
