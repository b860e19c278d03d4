#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <fstream>

#include "os/os.h"
#include "os/posix/errors.h"

#ifdef FASTLOADER_LINUX
#include <sys/syscall.h>
#endif

namespace fastloader::os {
namespace {

// Only a process's parent can ask the kernel this directly. Without /proc the answer is no.
bool is_zombie(int pid) {
  std::ifstream file("/proc/" + std::to_string(pid) + "/stat");
  std::string line;
  std::getline(file, line);
  const auto name_end = line.rfind(") ");
  return name_end != std::string::npos && line[name_end + 2] == 'Z';
}

}  // namespace

int process_id() { return ::getpid(); }

bool process_alive(int pid) {
  siginfo_t info{};
  if (::waitid(P_PID, static_cast<id_t>(pid), &info, WEXITED | WNOHANG | WNOWAIT) == 0) {
    // macOS reports a stopped child too, though it was not asked to.
    return info.si_pid == 0 || info.si_code == CLD_STOPPED;
  }
  return (::kill(pid, 0) == 0 || errno == EPERM) && !is_zombie(pid);
}

void wait_for_exit(int pid) {
#if defined(FASTLOADER_LINUX) && defined(SYS_pidfd_open)
  const Descriptor process(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  pollfd request{process.number(), POLLIN, 0};
  while (process && ::poll(&request, 1, -1) < 0 && errno == EINTR) {
  }
  if (request.revents & POLLIN) return;
#endif
  const bool is_parent = ::getppid() == pid;
  while (is_parent ? ::getppid() == pid : process_alive(pid)) ::poll(nullptr, 0, 200);
}

void kill_self() {
  ::kill(::getpid(), SIGKILL);
  ::_exit(1);
}

void block_signals() {
  sigset_t signals;
  sigfillset(&signals);
  for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void yield_to_waker() {
#ifdef FASTLOADER_LINUX
  const sched_param no_priority{};
  if (::sched_getscheduler(0) == SCHED_OTHER) ::sched_setscheduler(0, SCHED_BATCH, &no_priority);
#endif
}

void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  errno = ::pthread_atfork(before, in_parent, in_child);
  if (errno != 0) throw_errno("cannot register fork hooks");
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
