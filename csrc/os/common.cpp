// What is the same on every system.
#include <chrono>

#include "os/os.h"

namespace fastloader::os {
namespace {

// A table and not a set, so that there is no lock for a fork to leave held. Its untouched pages
// cost nothing.
constexpr int kTrackedDescriptors = 1 << 20;
std::atomic<bool> owned[kTrackedDescriptors];

void mark(int number, bool is_owned) {
  if (number >= 0 && number < kTrackedDescriptors) owned[number].store(is_owned);
}

}  // namespace

Descriptor::Descriptor(int number) : number_(number) { mark(number_, true); }

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  mark(number_, false);
  close_descriptor(number_);
}

bool is_own_descriptor(int number) {
  return number >= 0 && number < kTrackedDescriptors && owned[number].load();
}

double monotonic_s() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace fastloader::os
