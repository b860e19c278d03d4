// The pool's shared memory, and its two ends: the consumer's Dispatcher and each worker's Port.
//
// Every worker has a queue of tasks and a queue of results. The consumer never blocks on a full
// queue (it keeps a backlog), and a worker blocks only until the consumer next looks, so the two
// cannot deadlock. Everyone sleeps on a doorbell. Nothing here needs the GIL.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "pool/message.h"
#include "pool/queue.h"
#include "storage/storage.h"

namespace fastloader {

struct Channel {
  RecordQueue tasks;
  RecordQueue results;
  Doorbell worker_bell;
  std::atomic<bool> wants_room;   // The worker waits for space in `results`.
  std::atomic<bool> has_backlog;  // The consumer waits for space in `tasks`.
  std::atomic<bool> began;        // The worker has taken up the last kBegin.
  std::atomic<bool> should_rest;
  std::atomic<std::int64_t> sample_at;  // The place in its batch of the sample being loaded, or -1.
};

class Exchange {
 public:
  static std::shared_ptr<Exchange> create(int capacity);
  Exchange(os::Descriptor file, int capacity);

  struct Shared {
    Doorbell consumer_bell;
    std::atomic<std::uint64_t> arrivals;
    os::Word answered;                          // Tasks, since the consumer began the pass.
    std::atomic<std::uint32_t> awaiting_turns;  // Workers that sleep on `answered`.
    std::atomic<bool> cancelled;                // Workers drop their tasks, between samples.
    std::atomic<bool> closed;                   // Nobody will read or send again.
    std::atomic<double> trim_after_idle_s;      // Then an idle worker gives the ring's memory back.
  };

  int descriptor() const { return file_.number(); }
  int capacity() const { return capacity_; }
  Shared& shared() const { return *reinterpret_cast<Shared*>(mapping_.data()); }
  Channel& channel(int worker) const;

 private:
  os::Descriptor file_;
  int capacity_;
  os::Mapping mapping_;
};

// A worker's end. For one thread.
class Port {
 public:
  Port(std::shared_ptr<Exchange> exchange, std::shared_ptr<Ring> ring, int worker, Owner owner);

  // Empty after the timeout; a negative one is no limit. kExit once the pool is closed.
  std::optional<Message> receive(double timeout_s);
  // The body of the next message, if that has come and is a task. It lasts until receive().
  const std::string* next_task();
  // Any thread of the worker may send: a dataset's own threads have notes for the loader.
  void send(Header header, std::string_view body, const std::vector<Lease*>& slots);
  // Sleeps until `answered` tasks of the pass have been, it is cancelled, or the time is up.
  void await_turn(std::uint32_t answered, double timeout_s);
  Lease acquire(std::size_t size_bytes) { return ring_->acquire(size_bytes, owner_); }

  const std::atomic<bool>& cancelled() const { return exchange_->shared().cancelled; }
  void report_sample(std::int64_t at) { channel_.sample_at.store(at, std::memory_order_relaxed); }

 private:
  bool has_next();

  std::shared_ptr<Exchange> exchange_;
  std::shared_ptr<Ring> ring_;
  Channel& channel_;
  Owner owner_;
  std::shared_ptr<std::mutex> sending_ = std::make_shared<std::mutex>();
  std::shared_ptr<read::PassOverFiles> pass_;
  std::optional<double> trim_at_s_;  // It may lie beyond the timeout of one `receive`.
  std::unique_ptr<Message> next_;    // It has left the queue, and is yet to be received.
  std::string record_;
};

// The consumer's end. For one thread at a time, but for ask_to_rest() and close().
class Dispatcher {
 public:
  // The ring may be one that an earlier set of workers used.
  Dispatcher(int capacity, std::shared_ptr<Ring> ring);

  const std::shared_ptr<Exchange>& exchange() const { return exchange_; }
  const std::shared_ptr<Ring>& ring() const { return ring_; }

  // Readies a channel for a new worker, and returns that worker's name in the ring.
  Owner open(int worker);
  // Has dead_workers() watch the worker's process.
  void watch(int worker, int pid) { seats_.at(worker).pid = pid; }
  // Forgets a worker that can no longer write, with its messages and slots.
  void vacate(int worker);

  void send(int worker, Kind kind, std::int64_t position, std::string_view body);
  // Everything that has arrived, in order of arrival.
  std::vector<Message> receive();
  // Sleeps until there may be something to receive, a signal comes, or the time is up.
  void wait(double timeout_s);
  // The watched workers that have died. Their last messages can still be received.
  std::vector<int> dead_workers() const;
  // The same, but none if the last look was less than `interval_s` ago.
  std::vector<int> dead_workers_if_due(double interval_s);

  // True makes workers drop their tasks. False begins a pass.
  void set_cancelled(bool value);
  // Every worker receives a kRest once it has no task.
  void ask_to_rest();
  // Makes every worker's next receive a kExit.
  void close();

 private:
  struct Seat {
    Owner owner = kEmpty;
    int pid = 0;
    std::deque<std::string> backlog;
  };
  void flush(int worker);

  std::shared_ptr<Exchange> exchange_;
  std::shared_ptr<Ring> ring_;
  std::vector<Seat> seats_;
  std::atomic<int> used_seats_{0};
  double last_watch_s_ = 0;
  std::string record_;
};

// Kills this process as soon as `pid` ends, from a native thread: the worker may be stuck in C, and
// PR_SET_PDEATHSIG would fire when the thread that started the worker ends.
void exit_with(int pid);

}  // namespace fastloader
