// The pool and the ring under contention, and their messages under damage.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <random>
#include <thread>

#include "pool/native_worker.h"
#include "read_test_kit.h"

namespace {

using namespace fastloader;
using read::test::require;

constexpr int kWorkers = 3;

bool is_all(const void* data, std::size_t size_bytes, std::int64_t value) {
  const std::string expected(size_bytes, static_cast<char>(value));
  return std::memcmp(data, expected.data(), size_bytes) == 0;
}

// A sample is its index in every byte: one field that travels in a slot, and one in the message.
class Filler : public BatchSource {
 public:
  static constexpr std::size_t kLargeBytes = 33'000, kSmallBytes = 3'000;

  std::vector<std::size_t> field_bytes() const override { return {kLargeBytes, kSmallBytes}; }
  void fill(const BatchRequest& request) override {
    const auto value = static_cast<int>(request.indices[0]);
    if (value % 37 == 0) throw std::runtime_error("planted");
    std::memset(request.outputs[0], value, kLargeBytes * request.indices.size());
    std::memset(request.outputs[1], value, kSmallBytes * request.indices.size());
  }
};

// Holds batches for a random time, and drops them on a thread of its own, as a collector may.
class Keeper {
 public:
  ~Keeper() {
    is_done_ = true;
    thread_.join();
  }
  void keep(Message message) {
    std::lock_guard lock(mutex_);
    kept_.push_back(std::move(message));
  }

 private:
  void run() {
    std::mt19937 random(1);
    while (!is_done_) {
      std::this_thread::yield();
      std::unique_lock lock(mutex_);
      if (kept_.size() <= random() % 20) continue;
      std::swap(kept_[random() % kept_.size()], kept_.back());
      const Message message = std::move(kept_.back());
      kept_.pop_back();
      lock.unlock();
      const Lease& slot = message.slots.at(0);
      require(is_all(slot.data(), slot.size_bytes(), message.header.position), "a held batch");
    }
  }

  std::mutex mutex_;
  std::vector<Message> kept_;
  std::atomic<bool> is_done_{false};
  std::thread thread_{[this] { run(); }};
};

void batches_arrive_once_and_stay_intact() {
  constexpr std::int64_t kTasks = 3000;
  const auto ring = Ring::create();
  Dispatcher pool(kWorkers, ring);
  Filler source;
  Keeper keeper;
  const auto first_batch = std::make_shared<SharedBatch>();
  std::deque<NativeWorker> workers;
  for (int worker = 0; worker < kWorkers; ++worker) {
    workers.emplace_back(Port(pool.exchange(), ring, worker, pool.open(worker)), first_batch)
        .set_source(&source);
  }
  std::mt19937 random(0);
  std::vector<std::size_t> counts;
  std::vector<bool> has_arrived(kTasks);
  for (std::int64_t sent = 0, received = 0; received < kTasks;) {
    // Now and then far more tasks than the queues of results hold.
    const std::int64_t depth = random() % 200 == 0 ? 100 : 6;
    for (; sent < kTasks && sent - received < depth; ++sent) {
      const std::vector<std::int64_t> indices(counts.emplace_back(1 + random() % 6), sent);
      pool.send(sent % kWorkers, Kind::kTask, sent,
                {reinterpret_cast<const char*>(indices.data()), indices.size() * sizeof sent});
    }
    pool.wait(-1);
    for (Message& message : pool.receive()) {
      const std::int64_t position = message.header.position;
      require(!has_arrived.at(position), "each batch arrives once");
      has_arrived[position] = true;
      ++received;
      require((message.header.kind == Kind::kError) == (position % 37 == 0), "errors arrive");
      if (message.header.kind == Kind::kError) continue;
      require(message.body.size() == counts[position] * Filler::kSmallBytes &&
                  is_all(message.body.data(), message.body.size(), position),
              "a small field");
      keeper.keep(std::move(message));
    }
    if (random() % 100 == 0) ring->trim(kEvicting);
  }
  pool.close();
  workers.clear();
  ring->close();
}

// A sample is its index in one byte. It takes long enough for helpers to arrive.
class Slow : public BatchSource {
 public:
  std::vector<std::size_t> field_bytes() const override { return {1}; }
  void fill(const BatchRequest& request) override {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
    for (std::size_t i = 0; i < request.indices.size(); ++i) {
      if (request.indices[i] == 99) throw std::runtime_error("planted");
      request.outputs[0][i] = static_cast<std::byte>(request.indices[i]);
    }
  }
};

void a_first_batch_is_shared_whatever_becomes_of_it() {
  const auto ring = Ring::create();
  Dispatcher pool(kWorkers, ring);
  Slow source;
  const auto first_batch = std::make_shared<SharedBatch>();
  std::deque<NativeWorker> workers;
  for (int worker = 0; worker < kWorkers; ++worker) {
    workers.emplace_back(Port(pool.exchange(), ring, worker, pool.open(worker)), first_batch)
        .set_source(&source);
  }
  std::mt19937 random(3);
  const read::test::Rounds passes(300);
  for (int pass = 0; passes.has_more(pass, first_batch->helped() > 0); ++pass) {
    std::vector<std::int64_t> indices(random() % 9);  // An empty task is refused.
    for (auto& index : indices) index = random() % 100;
    const bool is_cancelled = pass % 5 == 0;
    pool.set_cancelled(false);
    first_batch->expect(pass, kWorkers);
    for (int worker = 0; worker < kWorkers; ++worker) {
      const std::string_view body(reinterpret_cast<const char*>(indices.data()),
                                  8 * indices.size());
      pool.send(worker, worker == pass % kWorkers ? Kind::kTask : Kind::kHelp, pass, body);
      pool.send(worker, Kind::kEnd, pass, {});
    }
    pool.set_cancelled(is_cancelled);
    int done = 0, answers = 0;
    while (done < kWorkers) {
      pool.wait(-1);
      for (const Message& message : pool.receive()) {
        ++(message.header.kind == Kind::kDone ? done : answers);
        if (message.header.kind == Kind::kDone) continue;
        const bool is_bad = indices.empty() || std::count(indices.begin(), indices.end(), 99);
        require((message.header.kind == Kind::kError) == is_bad, "a helper's error arrives");
        require(is_bad || message.body == std::string(indices.begin(), indices.end()), "a batch");
      }
    }
    require(answers == 1 || is_cancelled, "one answer for a shared batch");
  }
  require(first_batch->helped() > 0, "helpers took part");
  pool.close();
}

void a_backlog_of_long_tasks_does_not_deadlock() {
  const auto ring = Ring::create();
  Dispatcher pool(1, ring);
  std::thread echo([port = Port(pool.exchange(), ring, 0, pool.open(0))]() mutable {
    for (;;) {
      const Message task = *port.receive(-1);
      if (task.header.kind == Kind::kExit) return;
      port.send({Kind::kBatch, task.header.position, 0, {}}, task.body, {});
    }
  });
  const auto size_of = [](std::int64_t position) { return std::size_t(position * 997 % 90'000); };
  constexpr std::int64_t kTasks = 300;
  for (std::int64_t position = 0; position < kTasks; ++position) {
    pool.send(0, Kind::kTask, position, std::string(size_of(position), char(position)));
  }
  for (std::int64_t expected = 0; expected < kTasks;) {
    pool.wait(-1);
    for (const Message& reply : pool.receive()) {
      require(reply.header.position == expected && reply.body.size() == size_of(expected) &&
                  is_all(reply.body.data(), reply.body.size(), expected),
              "an echo");
      ++expected;
    }
  }
  pool.close();
  echo.join();
}

void a_damaged_message_is_refused_or_stays_in_bounds() {
  const auto ring = Ring::create();
  std::mt19937 random(2);
  int refused = 0;
  constexpr int kRounds = 3000;
  for (int round = 0; round < kRounds; ++round) {
    Lease first = ring->acquire(5000, kFirstWorker), second = ring->acquire(9000, kFirstWorker);
    const std::string body(round % 10 ? 20 : 70'000, 'x');
    std::string record =
        encode({Kind::kBatch, 1, 0, {}}, body, {&first, &second}, *ring, kFirstWorker);
    for (int flips = 1 + random() % 3; flips > 0; --flips) {
      record[random() % record.size()] ^= static_cast<char>(1 << random() % 8);
    }
    if (round % 4 == 0) record.resize(random() % record.size());
    try {
      const Message message = decode(record, *ring, kFirstWorker, kConsumer);
      for (const Lease& slot : message.slots) {
        require(slot.size_bytes() <= slot.segment()->mapping.size(), "a slot's bounds");
      }
    } catch (const std::runtime_error&) {
      ++refused;
    }
    ring->reclaim(kFirstWorker);
  }
  require(0 < refused && refused < kRounds, "the damage reaches the checks");
  require(Ring::held_leases() == 0 && ring->size_bytes() < 200'000, "a refusal leaks no slot");
}

void a_damaged_queue_is_refused() {
  const auto queue = std::make_unique<RecordQueue>();
  require(queue->try_push("record"), "room in an empty queue");
  char* length = reinterpret_cast<char*>(queue.get()) + 128;  // After the two cursors.
  require(*length == 6, "the queue's layout");
  length[5] = 1;
  try {
    std::string record;
    static_cast<void>(queue->try_pop(record));
    require(false, "a record longer than the queue");
  } catch (const std::runtime_error&) {
  }
}

// Much of the child's time goes to evicting.
void a_worker_that_is_killed_while_evicting_leaves_no_slot() {
  const auto ring = Ring::create();
  for (int round = 0; round < 40; ++round) {
    const pid_t child = fork();
    require(child >= 0, "fork");
    for (const auto own = child ? nullptr : Ring::attach(os::duplicate(ring->descriptor())); own;) {
      own->acquire(4 << 20, kFirstWorker);
      own->trim(kFirstWorker);
    }
    usleep(3000 + 137 * round);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    ring->reclaim(kFirstWorker);
    ring->trim(kConsumer);
    require(!os::kCanDiscard || ring->size_bytes() == 0, "all of its memory is given back");
  }
}

}  // namespace

int main() {
  a_worker_that_is_killed_while_evicting_leaves_no_slot();  // While there are no threads.
  batches_arrive_once_and_stay_intact();
  a_first_batch_is_shared_whatever_becomes_of_it();
  a_backlog_of_long_tasks_does_not_deadlock();
  a_damaged_message_is_refused_or_stays_in_bounds();
  a_damaged_queue_is_refused();
}
