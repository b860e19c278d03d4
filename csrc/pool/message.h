// What the consumer and a worker say to each other, and its form in a queue.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ring/ring.h"
#include "storage/counters.h"

namespace fastloader {

enum class Kind : std::uint32_t {
  // To a worker.
  kBegin,   // Start a pass.
  kRewind,  // Start another pass with the state that the last one left.
  kSeed,    // To a native worker: put its generators where the body says.
  kTask,
  kHelp,    // To a native worker: take a share of the pass's first batch.
  kPause,   // The pass was begun on a guess, and its next task may be long in coming.
  kResume,  // The guess was right.
  kEnd,     // End the pass, and answer kDone.
  kRest,    // Another pool is running, so give back what memory can be spared.
  kExit,
  // From a worker.
  kBatch,
  kError,
  kExhausted,  // Its iterable dataset has no batch for this task or any later one.
  kNote,       // Something that the consumer should know. It belongs to no task.
  kDone,       // It is ready, or has acted on kRewind or kEnd. The body says why it now exits.
};

struct Timing {
  double fetch_s = 0;
  double collate_s = 0;
  double pack_s = 0;
  double gc_s = 0;               // Python's collector, whose pauses the three above leave out.
  double cpu_s = 0;              // Of a worker process's own thread, since its last batch,
  double library_cpu_s = 0;      // and of its other threads.
  double queued_s = 0;           // The worker's wait for a CPU, likewise.
  std::int64_t files_ahead = 0;  // Those that a native worker found opened for it.
  read::FixedWork fixed;         // Decoding that is the same in every epoch.
  // The room that its samples would take on a shelf: -1 if they are random, or 0 if unknown.
  std::int64_t batch_bytes = 0;
  double slowest_s = 0;          // The batch's slowest sample,
  std::int64_t slowest_at = -1;  // and its place in the batch, if samples were timed one by one.
};

struct Header {
  Kind kind = Kind::kExit;
  std::int64_t position = 0;  // The task's number in its pass.
  std::uint64_t arrival = 0;  // Orders the results of different workers.
  Timing timing;
};

struct Message {
  Message() = default;
  Message(Message&&) = default;
  Message& operator=(Message&&) = default;

  Header header;
  int worker = 0;
  std::string body;
  std::vector<Lease> slots;
};

// Hands the slots over. A long body moves into one more slot, owned by `worker`.
std::string encode(const Header& header, std::string_view body, const std::vector<Lease*>& slots,
                   Ring& ring, Owner worker);

// Adopts the slots for `receiver`. Throws std::runtime_error on a damaged record.
Message decode(std::string_view record, Ring& ring, Owner worker, Owner receiver);

}  // namespace fastloader
