#include <cstdlib>

#include "os/windows/win32.h"

namespace fastloader::os {
namespace {

HANDLE open_process(int pid) { return ::OpenProcess(SYNCHRONIZE, FALSE, static_cast<DWORD>(pid)); }

}  // namespace

int process_id() { return static_cast<int>(::GetCurrentProcessId()); }

bool process_alive(int pid) {
  const HANDLE process = open_process(pid);
  if (!process) return ::GetLastError() != ERROR_INVALID_PARAMETER;
  return ::WaitForSingleObject(handle_of(own(process)), 0) != WAIT_OBJECT_0;
}

void wait_for_exit(int pid) {
  if (const Descriptor process = own(open_process(pid))) {
    ::WaitForSingleObject(handle_of(process), INFINITE);
  }
  while (process_alive(pid)) ::Sleep(200);
}

void kill_self() {
  ::TerminateProcess(::GetCurrentProcess(), 1);
  std::_Exit(1);
}

// Ctrl-C comes on a thread of its own.
void block_signals() {}

// Without the boost, a thread that is woken does not outrank the one that woke it.
void yield_to_waker() { ::SetThreadPriorityBoost(::GetCurrentThread(), TRUE); }

void at_fork(void (*)(), void (*)(), void (*)()) {}

std::pair<Descriptor, Descriptor> make_pipe() {
  HANDLE read_end, write_end;
  if (!::CreatePipe(&read_end, &write_end, nullptr, 0)) throw_last_error("cannot create a pipe");
  return {own(read_end), own(write_end)};
}

bool hung_up(const Descriptor& read_end) {
  return !::PeekNamedPipe(handle_of(read_end), nullptr, 0, nullptr, nullptr, nullptr) &&
         ::GetLastError() == ERROR_BROKEN_PIPE;
}

void* thread_value(std::uint32_t key) { return ::FlsGetValue(key); }

void set_thread_value(std::uint32_t key, void* value) {
  if (!::FlsSetValue(key, value)) throw_last_error("cannot keep a value for a thread");
}

std::uint32_t new_thread_key(void (*destroy)(void*)) {
  const DWORD key = ::FlsAlloc(destroy);
  if (key == FLS_OUT_OF_INDEXES) throw_last_error("cannot keep a value for a thread");
  return key;
}

}  // namespace fastloader::os
