#include <fcntl.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>

#include "os/os.h"

#ifdef FASTLOADER_LINUX
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

namespace fastloader::os {
namespace {

timespec to_timespec(double duration_s) {
  const auto whole = static_cast<time_t>(duration_s);
  return {whole, static_cast<long>((duration_s - static_cast<double>(whole)) * 1e9)};
}

}  // namespace

#ifdef FASTLOADER_LINUX

void wait_while(Word& word, std::uint32_t expected, double timeout_s) {
  const timespec limit = to_timespec(std::clamp(timeout_s, 0.0, 1e6));
  ::syscall(SYS_futex, &word, FUTEX_WAIT, expected, timeout_s < 0 ? nullptr : &limit, nullptr, 0);
}

void wake_all(Word& word) { ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0); }

double queued_s() {
  const Descriptor file(::open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC));
  char text[80] = {};
  unsigned long long running_ns = 0, queued_ns = 0;
  if (file && ::read(file.number(), text, sizeof text - 1) > 0) {
    std::sscanf(text, "%llu %llu", &running_ns, &queued_ns);
  }
  return static_cast<double>(queued_ns) / 1e9;
}

#else

// POSIX has no wait that works across processes and survives the death of one, so this naps.
// A nap is an eighth of the time waited so far, which bounds both the delay and the idle cost.
void wait_while(Word& word, std::uint32_t expected, double timeout_s) {
  const double start_s = monotonic_s();
  while (word.load() == expected) {
    const double waited_s = monotonic_s() - start_s;
    if (timeout_s >= 0 && waited_s >= timeout_s) return;
    const timespec nap = to_timespec(std::clamp(waited_s / 8, 20e-6, 20e-3));
    if (::nanosleep(&nap, nullptr) != 0) return;
  }
}

void wake_all(Word&) {}

double queued_s() { return 0; }

#endif

}  // namespace fastloader::os
