// What is the same on every system.
#include <chrono>

#include "os/os.h"
#include "os/private_descriptors.h"

namespace fastloader::os {
namespace {

// A table and not a set, so that there is no lock for a fork to leave held. Its untouched pages
// cost nothing.
constexpr int kTrackedDescriptors = 1 << 20;
std::atomic<bool> owned[kTrackedDescriptors];
thread_local bool has_private_table = false;  // Its numbers then say nothing of the process's.

void mark(int number, bool is_owned) {
  if (has_private_table) return;
  if (number >= 0 && number < kTrackedDescriptors) owned[number].store(is_owned);
}

}  // namespace

Descriptor::Descriptor(int number) : number_(number) { mark(number_, true); }

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  mark(number_, false);
  close_descriptor(number_);
}

int Descriptor::release() {
  mark(number_, false);
  return std::exchange(number_, -1);
}

bool use_private_descriptors() { return has_private_table = unshare_descriptors(); }

bool is_own_descriptor(int number) {
  return number >= 0 && number < kTrackedDescriptors && owned[number].load();
}

double monotonic_s() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace fastloader::os
