// A worker of the native lane: a thread that fills batches from a BatchSource, with no Python.
//
// A task's body is its int64 indices; a kBegin or kRewind carries the pass's seed as its position.
// A batch has a slot for each large field, then its arena's blocks, and the small fields end to end
// as its body: the layout of transport/compact.py. An error's body is a DrawnSoFar of before its
// task, and then the cause. A kSeed's is a DrawnSoFar too, or its start. After a kSeed, each
// batch's body ends with that of before its task.
#pragma once

#include <memory>
#include <thread>

#include "pool/batch_source.h"
#include "pool/exchange.h"
#include "pool/shared_batch.h"
#include "storage/files_ahead.h"

namespace fastloader {

// Enough for Python to put its own generators where a worker's were.
struct DrawnSoFar {
  std::uint64_t seed, torch_words, python_words;
  std::int64_t position;  // Of the task.
};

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
  double queued_lap_s();
  void run();
  void fill(const Message& task, std::uint64_t pass_seed, const DrawnSoFar& drawn,
            std::unique_ptr<read::FilesAhead>& next_files);

  Port port_;
  std::shared_ptr<SharedBatch> first_batch_;
  std::atomic<BatchSource*> source_{nullptr};
  std::uint64_t seed_ = 0;
  bool is_seeded_ = false;
  WorkerDraws draws_;
  read::DrivePace drive_;
  double queued_s_ = 0, next_lap_at_s_ = 0;
  const int pid_ = os::process_id();
  std::unique_ptr<std::thread> thread_;
};

}  // namespace fastloader
