#include "pool/exchange.h"

#include <algorithm>
#include <thread>

namespace fastloader {
namespace {

constexpr std::size_t kSharedBytes = 4096;

std::atomic<Owner> next_owner{kFirstWorker};

std::size_t exchange_bytes(int capacity) {
  return kSharedBytes + static_cast<std::size_t>(capacity) * sizeof(Channel);
}

}  // namespace

std::shared_ptr<Exchange> Exchange::create(int capacity) {
  if (capacity <= 0) throw std::invalid_argument("a pool needs at least one worker");
  auto file = os::shared_memory("fastloader-pool", exchange_bytes(capacity), os::Extent::kWhole);
  return std::make_shared<Exchange>(std::move(file), capacity);
}

Exchange::Exchange(os::Descriptor file, int capacity)
    : file_(std::move(file)), capacity_(capacity), mapping_(file_, 0, exchange_bytes(capacity)) {
  static_assert(sizeof(Shared) <= kSharedBytes);
}

Channel& Exchange::channel(int worker) const {
  if (worker < 0 || worker >= capacity_) throw std::out_of_range("no such worker");
  return reinterpret_cast<Channel*>(mapping_.data() + kSharedBytes)[worker];
}

Port::Port(std::shared_ptr<Exchange> exchange, std::shared_ptr<Ring> ring, int worker, Owner owner)
    : exchange_(std::move(exchange)),
      ring_(std::move(ring)),
      channel_(exchange_->channel(worker)),
      owner_(owner) {}

bool Port::has_next() {
  if (!next_ && channel_.tasks.try_pop(record_)) {
    if (channel_.has_backlog) exchange_->shared().consumer_bell.ring();
    next_ = std::make_unique<Message>(decode(record_, *ring_, owner_, owner_));
  }
  return next_ != nullptr;
}

const std::string* Port::next_task() {
  return has_next() && next_->header.kind == Kind::kTask && !cancelled() ? &next_->body : nullptr;
}

std::optional<Message> Port::receive(double timeout_s) {
  auto& shared = exchange_->shared();
  std::optional<double> start_s;
  while (!shared.closed) {
    if (has_next()) {
      Message message = std::move(*std::exchange(next_, nullptr));
      if (message.header.kind == Kind::kBegin) {
        pass_ = std::make_shared<read::PassOverFiles>();
        channel_.began = true;
      }
      if (message.header.kind == Kind::kEnd) pass_.reset();
      trim_at_s_.reset();
      if (const double idle_s = shared.trim_after_idle_s; !pass_ && idle_s > 0) {
        trim_at_s_ = os::monotonic_s() + idle_s;
      }
      return message;
    }
    if (channel_.should_rest.exchange(false)) {
      Message message;
      message.header.kind = Kind::kRest;
      return message;
    }
    const double now_s = os::monotonic_s();
    if (!start_s) start_s = now_s;
    const double waited_s = now_s - *start_s;
    if (timeout_s >= 0 && waited_s >= timeout_s) return std::nullopt;
    if (trim_at_s_ && now_s >= *trim_at_s_) {
      ring_->trim(owner_);
      trim_at_s_.reset();
    }
    double nap_s = timeout_s < 0 ? -1 : timeout_s - waited_s;
    if (trim_at_s_ && (nap_s < 0 || now_s + nap_s > *trim_at_s_)) nap_s = *trim_at_s_ - now_s;
    channel_.worker_bell.wait(
        nap_s, [&] { return !channel_.tasks.empty() || channel_.should_rest || shared.closed; });
  }
  pass_.reset();
  return Message{};
}

void Port::send(Header header, std::string_view body, const std::vector<Lease*>& slots) {
  const std::lock_guard lock(*sending_);
  auto& shared = exchange_->shared();
  header.arrival = ++shared.arrivals;
  const std::string record = encode(header, body, slots, *ring_, owner_);
  while (!channel_.results.try_push(record) && !shared.closed) {
    channel_.wants_room = true;
    channel_.worker_bell.wait(
        -1, [&] { return channel_.results.has_room(record.size()) || shared.closed; });
    channel_.wants_room = false;
  }
  shared.consumer_bell.ring();
  if (header.kind == Kind::kNote || header.kind == Kind::kDone) return;
  ++shared.answered;
  if (shared.awaiting_turns) os::wake_all(shared.answered);
}

void Port::await_turn(std::uint32_t answered, double timeout_s) {
  auto& shared = exchange_->shared();
  const double deadline_s = os::monotonic_s() + timeout_s;
  ++shared.awaiting_turns;
  for (;;) {
    const std::uint32_t seen = shared.answered;
    const double left_s = deadline_s - os::monotonic_s();
    if (seen >= answered || shared.cancelled || left_s <= 0) break;
    os::wait_while(shared.answered, seen, left_s);
  }
  --shared.awaiting_turns;
}

Dispatcher::Dispatcher(int capacity, std::shared_ptr<Ring> ring)
    : exchange_(Exchange::create(capacity)), ring_(std::move(ring)), seats_(capacity) {}

Owner Dispatcher::open(int worker) {
  vacate(worker);
  used_seats_ = std::max(used_seats_.load(), worker + 1);
  return seats_[worker].owner = next_owner++;
}

void Dispatcher::vacate(int worker) {
  Channel& channel = exchange_->channel(worker);
  channel.tasks.clear();
  channel.results.clear();
  channel.wants_room = channel.has_backlog = channel.began = channel.should_rest = false;
  channel.sample_at = -1;
  if (seats_[worker].owner != kEmpty) ring_->reclaim(seats_[worker].owner);
  seats_[worker] = {};
}

void Dispatcher::send(int worker, Kind kind, std::int64_t position, std::string_view body) {
  Seat& seat = seats_.at(worker);
  if (seat.owner == kEmpty) throw std::logic_error("a message for a worker that is not there");
  if (kind == Kind::kBegin) exchange_->channel(worker).began = false;
  seat.backlog.push_back(encode({kind, position, 0, {}}, body, {}, *ring_, seat.owner));
  flush(worker);
}

void Dispatcher::flush(int worker) {
  auto& backlog = seats_[worker].backlog;
  if (backlog.empty()) return;
  Channel& channel = exchange_->channel(worker);
  while (!backlog.empty() && channel.tasks.try_push(backlog.front())) backlog.pop_front();
  channel.has_backlog = !backlog.empty();
  channel.worker_bell.ring();
}

std::vector<Message> Dispatcher::receive() {
  std::vector<Message> messages;
  ring_->tidy();
  for (int worker = 0; worker < used_seats_; ++worker) {
    Channel& channel = exchange_->channel(worker);
    flush(worker);
    while (channel.results.try_pop(record_)) {
      if (channel.wants_room) channel.worker_bell.ring();
      messages.push_back(decode(record_, *ring_, seats_[worker].owner, kConsumer));
      messages.back().worker = worker;
    }
  }
  std::sort(messages.begin(), messages.end(),
            [](const auto& a, const auto& b) { return a.header.arrival < b.header.arrival; });
  return messages;
}

void Dispatcher::wait(double timeout_s) {
  auto& shared = exchange_->shared();
  shared.consumer_bell.wait(timeout_s, [&] {
    for (int worker = 0; worker < used_seats_; ++worker) {
      const Channel& channel = exchange_->channel(worker);
      if (!channel.results.empty() || (channel.has_backlog && channel.tasks.empty())) return true;
    }
    return shared.closed.load();
  });
}

std::vector<int> Dispatcher::dead_workers() const {
  std::vector<int> dead;
  for (int worker = 0; worker < used_seats_; ++worker) {
    if (seats_[worker].pid != 0 && !os::process_alive(seats_[worker].pid)) dead.push_back(worker);
  }
  return dead;
}

std::vector<int> Dispatcher::dead_workers_if_due(double interval_s) {
  const double now_s = os::monotonic_s();
  if (now_s - last_watch_s_ < interval_s) return {};
  last_watch_s_ = now_s;
  return dead_workers();
}

void Dispatcher::set_cancelled(bool value) {
  auto& shared = exchange_->shared();
  shared.cancelled = value;
  shared.answered = value ? shared.answered + 1 : 0;  // A sleeper wakes only for a new value.
  if (value && shared.awaiting_turns) os::wake_all(shared.answered);
}

void Dispatcher::ask_to_rest() {
  for (int worker = 0; worker < used_seats_; ++worker) {
    exchange_->channel(worker).should_rest = true;
    exchange_->channel(worker).worker_bell.ring();
  }
}

void Dispatcher::close() {
  auto& shared = exchange_->shared();
  shared.closed = true;
  set_cancelled(true);
  for (int worker = 0; worker < used_seats_; ++worker)
    exchange_->channel(worker).worker_bell.ring();
  shared.consumer_bell.ring();
}

void exit_with(int pid) {
  std::thread([pid] {
    os::block_signals();
    os::wait_for_exit(pid);
    os::kill_self();
  }).detach();
}

}  // namespace fastloader
