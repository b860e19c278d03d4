// The generators that one of torch's worker processes would have, for a native worker.
//
// How much a sample draws depends on its content, so a batch's samples must draw in order. Threads
// that share a batch take turns: `next_` is the place in the batch of the sample whose turn it is.
#pragma once

#include <atomic>

#include "os/os.h"
#include "random/mersenne.h"

namespace fastloader {

class WorkerDraws {
 public:
  // As if so many words had been drawn since the seeding.
  void seed(std::uint64_t value, std::uint64_t torch_words = 0, std::uint64_t python_words = 0) {
    generators = {Mersenne::seeded_as_torch(value), Mersenne::seeded_as_python(value)};
    while (generators.torch.drawn < torch_words) generators.torch.next();
    while (generators.python.drawn < python_words) generators.python.next();
  }
  void begin_batch() { next_ = 0; }

  // Waits until the samples before `place` have drawn. False if they never will.
  [[nodiscard]] bool await_turn(std::uint32_t place) {
    for (;;) {
      const std::uint32_t next = next_;
      if (next == place || next == kAbandoned) return next == place;
      ++waiting_;
      os::wait_while(next_, next, -1);
      --waiting_;
    }
  }
  void end_turn(std::uint32_t place, std::uint32_t samples) {
    next_.compare_exchange_strong(place, place + samples);  // Unless abandoned meanwhile.
    wake();
  }
  // For a thread that will not take its turn.
  void abandon() {
    next_ = kAbandoned;
    wake();
  }

  Generators generators;  // Of the thread whose turn it is, or between batches of the worker.

 private:
  static constexpr std::uint32_t kAbandoned = ~std::uint32_t{0};

  // All is sequentially consistent: either this sees the waiter, or the waiter the new value.
  void wake() {
    if (waiting_ > 0) os::wake_all(next_);
  }

  os::Word next_{};
  std::atomic<std::uint32_t> waiting_{0};
};

}  // namespace fastloader
