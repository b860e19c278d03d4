#include "ring/fork_guard.h"

#include <algorithm>
#include <mutex>
#include <system_error>
#include <tuple>

namespace fastloader::fork_guard {
namespace {

struct State {
  std::mutex mutex;  // Held across each fork.
  std::uint64_t forks = 0;
  std::uint64_t holds = 0;
  Pipes pipes;
  bool last_is_open = false;
};

State* state = nullptr;  // Never freed: batches may die after static destructors have run.

void before_fork() {
  state->mutex.lock();
  ++state->forks;
  if (state->holds == 0) return;
  auto& all = state->pipes;
  if (!state->last_is_open) {
    const auto is_over = [](const auto& pipe) { return pipe->children_gone(); };
    all.erase(std::remove_if(all.begin(), all.end(), is_over), all.end());
    all.push_back(std::make_shared<Pipe>());
    state->last_is_open = true;
    try {
      std::tie(all.back()->read_end, all.back()->write_end) = os::make_pipe();
    } catch (const std::system_error&) {
      // Out of descriptors. The slots held now are never reused, which is safe.
    }
  }
  all.back()->last_fork = state->forks;
}

void in_parent() { state->mutex.unlock(); }

// The old state stays allocated, and with it the write end that this child must keep open.
void in_child() {
  static std::vector<State*>* const inherited = new std::vector<State*>;
  inherited->push_back(state);
  for (auto& pipe : state->pipes) pipe->read_end = {};
  state = new State;
}

const bool installed = [] {
  state = new State;
  os::at_fork(before_fork, in_parent, in_child);
  return true;
}();

}  // namespace

std::uint64_t begin_hold() {
  std::lock_guard lock(state->mutex);
  ++state->holds;
  return state->forks;
}

Pipes end_hold(std::uint64_t ticket) {
  std::lock_guard lock(state->mutex);
  Pipes since;
  for (const auto& pipe : state->pipes) {
    if (pipe->last_fork <= ticket) continue;
    if (pipe == state->pipes.back()) state->last_is_open = false;
    pipe->write_end = {};
    since.push_back(pipe);
  }
  if (--state->holds == 0) {
    state->pipes.clear();
    state->last_is_open = false;
  }
  return since;
}

}  // namespace fastloader::fork_guard
