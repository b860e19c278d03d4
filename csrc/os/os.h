// Every call into the operating system goes through this header. There are two implementations:
// Linux, and plain POSIX (other systems, or FASTLOADER_POSIX). Failures throw std::system_error.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#if defined(__linux__) && !defined(FASTLOADER_POSIX)
#define FASTLOADER_LINUX 1
#endif

namespace fastloader::os {

// Descriptors

[[noreturn]] void throw_errno(const std::string& what);

// Owns a file descriptor. Idle workers give up every descriptor but those owned this way.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

bool is_own_descriptor(int number);

// Files

struct FileStatus {
  std::uint64_t size_bytes;
  // Device, inode, and the times of the last write and the last change, in nanoseconds.
  std::uint64_t identity[4];
};

// Empty if there is no such file.
std::optional<FileStatus> status_of(const std::string& path);
FileStatus status_of(int descriptor);

// An empty descriptor if there is no such file.
Descriptor open_to_read(const std::string& path);
Descriptor duplicate(int descriptor);

// Reads less than `size_bytes` only at the end of the file.
std::size_t read_at(int descriptor, std::uint64_t offset, std::byte* into, std::size_t size_bytes);

// Reads what the system has in memory, which may be nothing, and never waits for a disk.
std::size_t read_cached_at(int descriptor, std::uint64_t offset, std::byte* into,
                           std::size_t size_bytes);

// Starts to bring a range into the page cache, without waiting for it.
void will_read(int descriptor, std::uint64_t offset, std::size_t size_bytes);

void write_at(int descriptor, std::uint64_t offset, const std::byte* from, std::size_t size_bytes);

// An advisory lock that ends with its holder. It keeps out other openings of the file, also those
// of this process. Never waits.
bool try_lock(const Descriptor& file);
void unlock(const Descriptor& file);

std::size_t descriptor_limit();

// A function of a shared library or of one that it links, or null. The library stays loaded.
void* library_symbol(const std::string& library, const char* name);

// Shared memory

#ifdef FASTLOADER_LINUX
constexpr bool kCanDiscard = true;  // Whether Mapping::discard frees anything.
#else
constexpr bool kCanDiscard = false;
#endif

std::size_t page_bytes();

// An empty file with no name, which vanishes with its last descriptor and mapping.
Descriptor anonymous_file(const char* label);

// Grows the file to `size_bytes` of holes. Only its creator may call this, before sharing it.
void resize(const Descriptor& file, std::uint64_t size_bytes);

// Backs a range with memory, so that a shortage is an error here and not a SIGBUS later.
void reserve(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes);

// Like Mapping::discard, for a range that this process has not mapped.
void discard(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes);

// Whether other processes that map the file see what is written to a mapping.
enum class Writes { kShared, kPrivate };

// A readable and writable view of a file.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Descriptor& file, std::uint64_t offset, std::size_t size_bytes,
          Writes writes = Writes::kShared);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  std::size_t size() const { return size_; }

  // Maps a page-aligned range in one call, which is cheaper than a fault for each page.
  void prefault(std::size_t offset, std::size_t size_bytes) const;
  // Gives the memory of a page-aligned range back, in every process, where the system can.
  void discard(std::size_t offset, std::size_t size_bytes) const;

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

// Waiting

double monotonic_s();

// Sleeps while `word == expected`, also across processes. May return early, as on a signal.
// A negative timeout is no limit.
void wait_while(const std::atomic<std::uint32_t>& word, std::uint32_t expected, double timeout_s);
void wake_all(std::atomic<std::uint32_t>& word);

// Processes and threads

int process_id();

// False for a process that has ended, whether or not it was reaped. Reaps nothing.
bool process_alive(int pid);

// Returns when the process has ended.
void wait_for_exit(int pid);

[[noreturn]] void kill_self();

// Keeps asynchronous signals off the calling thread, so that they interrupt Python's.
void block_signals();

// Marks the calling thread as background work: waking it does not preempt the waker.
void yield_to_waker();

// Runs the hooks around every fork. Any of them may be null.
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// A pipe: {read end, write end}. Both close on exec.
std::pair<Descriptor, Descriptor> make_pipe();

// True once no process has the pipe's write end open.
bool hung_up(const Descriptor& read_end);

}  // namespace fastloader::os
