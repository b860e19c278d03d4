// A forked child sees its parent's batches through the same shared pages, and may go on reading
// one after the parent has dropped it. This tells when every such child is gone.
//
// While batches are held, each fork hands the child the write end of a pipe. The pipe hangs up
// when the child and its descendants have exited or called exec.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "os/os.h"

namespace fastloader::fork_guard {

struct Pipe {
  os::Descriptor read_end;   // Empty if no pipe could be made: such children never count as gone.
  os::Descriptor write_end;  // Kept while later forks may share this pipe.
  std::uint64_t last_fork = 0;

  bool children_gone() const { return read_end && os::hung_up(read_end); }
};

using Pipes = std::vector<std::shared_ptr<Pipe>>;

// Returns a ticket for end_hold.
std::uint64_t begin_hold();

// Returns the pipes of the forks made since the matching begin_hold.
Pipes end_hold(std::uint64_t ticket);

}  // namespace fastloader::fork_guard
