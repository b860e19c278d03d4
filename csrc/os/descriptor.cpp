#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "os/os.h"

namespace fastloader::os {
namespace {

// A table and not a set, so that there is no lock for a fork to leave held. Its untouched pages
// cost nothing.
constexpr int kTrackedDescriptors = 1 << 20;
std::atomic<bool> owned[kTrackedDescriptors];

void mark(int number, bool is_owned) {
  if (number >= 0 && number < kTrackedDescriptors) owned[number].store(is_owned);
}

}  // namespace

void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

Descriptor::Descriptor(int number) : number_(number) { mark(number_, true); }

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  mark(number_, false);
  ::close(number_);
}

bool is_own_descriptor(int number) {
  return number >= 0 && number < kTrackedDescriptors && owned[number].load();
}

std::pair<Descriptor, Descriptor> make_pipe() {
  int ends[2];
  if (::pipe(ends) != 0) throw_errno("cannot create a pipe");
  for (int end : ends) ::fcntl(end, F_SETFD, FD_CLOEXEC);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

bool hung_up(const Descriptor& read_end) {
  pollfd request{read_end.number(), POLLIN, 0};
  return ::poll(&request, 1, 0) > 0 && (request.revents & POLLHUP);
}

}  // namespace fastloader::os
