#include "cache/read_ahead.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

namespace fastloader::read {
namespace {

constexpr int kSlowThreads = 16;
constexpr auto kIdleTime = std::chrono::seconds(1);
constexpr double kGuessLifeS = 0.05;

std::atomic<bool> stopping{false};
os::Word running_threads;
std::atomic<std::uint64_t> last_ticket{0};

// Guards each ReadAhead's pointer to its state.
std::mutex states_mutex;

[[maybe_unused]] const bool has_fork_hooks =
    (os::at_fork([] { states_mutex.lock(); }, [] { states_mutex.unlock(); },
                 [] {
                   running_threads = 0;
                   states_mutex.unlock();
                 }),
     true);

int thread_limit(bool is_slow) {
  static const int cores = static_cast<int>(std::thread::hardware_concurrency());
  return is_slow ? kSlowThreads : std::clamp(cores, 1, 8);
}

}  // namespace

struct ReadAhead::State : std::enable_shared_from_this<State> {
  struct Job {
    Upcoming next;
    bool is_guess;
  };
  using Claims = std::vector<std::pair<std::shared_ptr<ChunkCache>, CacheKey>>;

  const int pid = os::process_id();
  std::atomic<bool> closed{false};
  // Held by the thread that waits for room, so that chunks get theirs in the order of need.
  std::mutex turn;
  std::mutex mutex;  // For all below.
  std::condition_variable has_work;
  std::deque<Job> jobs;
  std::map<std::uint64_t, Claims> announced;
  int threads = 0;

  void push(Job job) {
    const int limit = thread_limit(job.next.chunk->is_slow());
    std::vector<Job> overtaken;  // They are destroyed without the lock.
    const std::lock_guard lock(mutex);
    // A guess that the reader has overtaken would only push out a chunk that is still needed.
    const auto is_overtaken = [&](const Job& earlier) {
      const CacheKey key = earlier.next.chunk->key();
      return earlier.is_guess && key.array == job.next.chunk->key().array &&
             key.chunk < job.next.in_use.first;
    };
    while (job.is_guess && !jobs.empty() && is_overtaken(jobs.front())) {
      overtaken.push_back(std::move(jobs.front()));
      jobs.pop_front();
    }
    jobs.push_back(std::move(job));
    has_work.notify_one();
    if (threads >= limit || stopping) return;
    ++running_threads;
    try {
      std::thread([self = shared_from_this()]() mutable {
        os::block_signals();
        while (self->run_one()) {
        }
        self.reset();
        --running_threads;
        os::wake_all(running_threads);
      }).detach();
      ++threads;
    } catch (const std::system_error&) {
      --running_threads;  // Readers decode for themselves.
    }
  }

  bool next_job(Job& job) {
    std::unique_lock lock(mutex);
    // In short steps, so that the end of the program does not wait for an idle thread.
    const auto give_up = std::chrono::steady_clock::now() + kIdleTime;
    while (jobs.empty() && !closed && !stopping && std::chrono::steady_clock::now() < give_up) {
      has_work.wait_for(lock, std::chrono::milliseconds(50));
    }
    if (jobs.empty() || closed || stopping) {
      --threads;
      return false;
    }
    job = std::move(jobs.front());
    jobs.pop_front();
    return true;
  }

  ChunkCache::Lease wait_for_room(const Job& job) {
    auto& cache = *job.next.cache;
    const auto mode = job.is_guess ? ChunkCache::Mode::kAhead : ChunkCache::Mode::kExpected;
    const double give_up_s = os::monotonic_s() + kGuessLifeS;
    while (!closed && !stopping && !(job.is_guess && os::monotonic_s() > give_up_s)) {
      const auto seen = cache.changes();
      bool no_room = false;
      auto lease = cache.acquire(job.next.chunk->key(), job.next.chunk->size_bytes(), mode,
                                 &no_room, nullptr, job.next.in_use);
      if (!no_room) return lease;
      cache.wait_for_change(seen, job.is_guess ? 0.001 : 0.25);
    }
    return {};
  }

  bool run_one() {
    Job job;
    std::unique_lock my_turn(turn);
    if (!next_job(job)) return false;
    try {
      auto lease = wait_for_room(job);
      my_turn.unlock();
      if (!lease) return true;
      job.next.chunk->load(lease.data(), *job.next.counters);
      ++job.next.counters->cache_misses;
      lease.publish();
    } catch (const std::exception&) {
      // The reader that needs this chunk meets the same error, and can report it.
    }
    return true;
  }
};

std::shared_ptr<ReadAhead::State> ReadAhead::state() {
  const std::lock_guard lock(states_mutex);
  if (state_ && state_->pid != os::process_id()) {
    // The parent's threads may have held its locks at the fork. It is left as it is, for good.
    static auto* inherited = new std::vector<std::shared_ptr<State>>;
    inherited->push_back(std::move(state_));
  }
  if (!state_) state_ = std::make_shared<State>();
  return state_;
}

ReadAhead::~ReadAhead() {
  if (!state_) return;
  const auto own = state();
  own->closed = true;
  std::deque<State::Job> dropped;
  {
    const std::lock_guard lock(own->mutex);
    dropped.swap(own->jobs);
    own->has_work.notify_all();
  }
  while (!own->announced.empty()) retire(own->announced.begin()->first);
}

std::uint64_t ReadAhead::announce(std::vector<Upcoming> chunks,
                                  const std::vector<std::int64_t>& turns) {
  const auto own = state();
  const std::uint64_t ticket = mix(static_cast<std::uint64_t>(own->pid), ++last_ticket);
  State::Claims claims;
  for (auto& next : chunks) {
    const std::size_t size_bytes = next.chunk->size_bytes();
    if (size_bytes == 0 || size_bytes > next.cache->budget_bytes()) continue;
    const auto turn_of = [&](std::size_t sample) {
      return turns.empty() ? 0 : static_cast<std::uint64_t>(turns.at(sample));
    };
    next.cache->expect(next.chunk->key(), next.uses, ticket,
                       {turn_of(next.first_sample), turn_of(next.last_sample)});
    claims.emplace_back(next.cache, next.chunk->key());
    if (!next.is_only_kept) own->push({std::move(next), false});
  }
  const std::lock_guard lock(own->mutex);
  own->announced[ticket] = std::move(claims);
  return ticket;
}

void ReadAhead::retire(std::uint64_t ticket) {
  const auto own = state();
  std::unique_lock lock(own->mutex);
  const auto claims = own->announced.extract(ticket);
  lock.unlock();
  if (!claims) return;
  for (const auto& [cache, key] : claims.mapped()) cache->forget(key, ticket);
}

void ReadAhead::guess(Upcoming chunk) { state()->push({std::move(chunk), true}); }

void stop_reading_ahead() {
  // A request to a server that no longer answers must not keep the program from ending.
  const double give_up_s = os::monotonic_s() + 5;
  stopping = true;
  while (const auto running = running_threads.load()) {
    if (os::monotonic_s() > give_up_s) return;
    os::wait_while(running_threads, running, 0.05);
  }
}

}  // namespace fastloader::read
