// The first batch of a pass, which all native workers fill together: the loop waits for it alone.
//
//   closed -> expected (by the consumer) -> open (by the worker that has the task) -> closed
//
// The others get a kHelp before their own tasks. Each takes slices of the batch until none is left.
#pragma once

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "pool/batch_source.h"

namespace fastloader {

class SharedBatch : public std::enable_shared_from_this<SharedBatch> {
 public:
  // Before the task and the kHelps are sent. No worker may be in an earlier pass.
  void expect(std::int64_t position, std::size_t threads);

  // source.fill(request), with the helpers if this is the expected task. Throws what they threw.
  void fill(std::int64_t position, BatchSource& source, const BatchRequest& request);
  // Lets the helpers go, if this was the expected task and it never came to fill().
  void give_up(std::int64_t position);
  void help(const std::atomic<bool>& cancelled);

  // How many slices helpers have filled, in all passes.
  std::size_t helped() const { return helped_; }

 private:
  enum class State { kClosed, kExpected, kOpen };
  std::size_t take_slices(std::unique_lock<std::mutex>& lock);

  std::atomic<std::size_t> helped_{0};
  std::mutex mutex_;  // Guards what follows.
  std::condition_variable changed_;
  State state_ = State::kClosed;
  std::int64_t position_ = -1;
  std::size_t slices_ = 0, taken_ = 0, done_ = 0;
  BatchSource* source_ = nullptr;
  const BatchRequest* request_ = nullptr;
  std::exception_ptr failure_;
};

}  // namespace fastloader
