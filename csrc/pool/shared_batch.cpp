#include "pool/shared_batch.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace fastloader {
namespace {

constexpr std::chrono::milliseconds kCancelPoll{20};

void fill_slice(BatchSource& source, const BatchRequest& whole, std::size_t slice,
                std::size_t slices) {
  const std::size_t samples = whole.indices.size();
  source.fill(
      whole.slice(samples * slice / slices, samples * (slice + 1) / slices, source.field_bytes()));
}

}  // namespace

void SharedBatch::expect(std::int64_t position, std::size_t threads) {
  const std::lock_guard lock(mutex_);
  state_ = State::kExpected;
  position_ = position;
  slices_ = threads;
}

void SharedBatch::fill(std::int64_t position, BatchSource& source, const BatchRequest& request) {
  std::unique_lock lock(mutex_);
  if (state_ != State::kExpected || position != position_) {
    lock.unlock();
    return source.fill(request);
  }
  state_ = State::kOpen;
  const std::size_t samples = request.indices.size();
  slices_ = std::clamp(slices_, (samples - 1) / source.longest_slice() + 1, samples);
  taken_ = done_ = 0;
  source_ = &source;
  request_ = &request;
  changed_.notify_all();
  take_slices(lock);
  changed_.wait(lock, [this] { return done_ == slices_; });
  state_ = State::kClosed;
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void SharedBatch::give_up(std::int64_t position) {
  const std::lock_guard lock(mutex_);
  if (state_ != State::kExpected || position != position_) return;
  state_ = State::kClosed;
  changed_.notify_all();
}

void SharedBatch::help(const std::atomic<bool>& cancelled) {
  std::unique_lock lock(mutex_);
  while (state_ == State::kExpected && !cancelled) {
    // On the system's clock, since older sanitizers do not know the call that waits on the other.
    changed_.wait_until(lock, std::chrono::system_clock::now() + kCancelPoll);
  }
  if (state_ == State::kOpen) helped_ += take_slices(lock);
}

std::size_t SharedBatch::take_slices(std::unique_lock<std::mutex>& lock) {
  std::size_t count = 0;
  for (; taken_ < slices_; ++count) {
    const std::size_t slice = taken_++;
    std::exception_ptr failure;
    lock.unlock();
    try {
      fill_slice(*source_, *request_, slice, slices_);
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (failure) failure_ = std::move(failure);
    if (++done_ == slices_) changed_.notify_all();
  }
  return count;
}

}  // namespace fastloader
