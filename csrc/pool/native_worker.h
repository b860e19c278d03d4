// A worker of the native lane: a thread that fills batches from a BatchSource, with no Python.
//
// A task's body is its int64 indices; a kBegin or kRewind carries the pass's seed as its position.
// A batch has a slot for each large field, then its arena's blocks, and the small fields end to end
// as its body.
#pragma once

#include <memory>
#include <thread>

#include "pool/batch_source.h"
#include "pool/exchange.h"
#include "pool/shared_batch.h"

namespace fastloader {

class NativeWorker {
 public:
  // `first_batch` is the same for all workers of a pool.
  NativeWorker(Port port, std::shared_ptr<SharedBatch> first_batch);
  ~NativeWorker() { join(); }

  // The pool must be closed by now. Waits for the batch being filled, if any.
  void join();

  // Only between passes. The caller keeps `source` alive until the pass has ended.
  void set_source(BatchSource* source) { source_ = source; }

 private:
  void run();
  void fill(const Message& task, std::uint64_t pass_seed);

  Port port_;
  std::shared_ptr<SharedBatch> first_batch_;
  std::atomic<BatchSource*> source_{nullptr};
  const int pid_ = os::process_id();
  std::unique_ptr<std::thread> thread_;
};

}  // namespace fastloader
