// WaitOnAddress does not cross processes. So each thread sleeps on an event that is named after it,
// and lists itself in the word meanwhile. A waker sets the events of those listed. A party may die
// at any point: a dead sleeper's place stays taken, and once all are, sleepers nap instead.
#include <algorithm>
#include <cmath>

#include "os/windows/win32.h"

namespace fastloader::os {
namespace {

constexpr double kLongestWaitS = 1e6;

// A thread's handles on the events of the threads that it last dealt with, itself among them.
class Events {
 public:
  // Null if the system has none to give. It is the same event whichever party asks first.
  HANDLE of(DWORD thread) {
    for (const auto& [owner, event] : known_) {
      if (owner == thread && event) return handle_of(event);
    }
    const std::wstring name = L"Local\\fastloader-thread-" + std::to_wstring(thread);
    auto& [owner, event] = known_[next_++ % known_.size()];
    owner = thread;
    event = own(::CreateEventW(nullptr, /*bManualReset=*/FALSE, FALSE, name.c_str()));
    return event ? handle_of(event) : nullptr;
  }

 private:
  std::array<std::pair<DWORD, Descriptor>, 64> known_;
  std::size_t next_ = 0;
};

Events& events() { return FASTLOADER_PER_THREAD(Events); }

}  // namespace

// A sleeper lists itself and then reads the word; a waker has changed the word and then reads the
// list. Both are sequentially consistent, so one of them sees the other.
void wait_while(Word& word, std::uint32_t expected, double timeout_s) {
  const std::uint32_t thread = ::GetCurrentThreadId();
  const HANDLE event = events().of(thread);
  for (auto& place : word.sleepers) {
    std::uint32_t listed = 0;
    if (!event || !place.compare_exchange_strong(listed, thread)) continue;
    const auto limit_ms =
        static_cast<DWORD>(std::ceil(std::clamp(timeout_s, 0.0, kLongestWaitS) * 1e3));
    if (word == expected) ::WaitForSingleObject(event, timeout_s < 0 ? INFINITE : limit_ms);
    place = 0;
    return;
  }
  if (word == expected) ::Sleep(1);  // The list is full.
}

void wake_all(Word& word) {
  for (const std::uint32_t thread : word.sleepers) {
    if (thread == 0) continue;
    if (const HANDLE event = events().of(thread)) ::SetEvent(event);
  }
}

double queued_s() { return 0; }

}  // namespace fastloader::os
