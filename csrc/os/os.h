// Every call into the operating system goes through this header. os/windows implements it for
// Windows, and os/posix for Linux and for plain POSIX (other systems, or FASTLOADER_POSIX).
// Failures throw std::system_error, whose default_error_condition() is an errno.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#if defined(__linux__) && !defined(FASTLOADER_POSIX)
#define FASTLOADER_LINUX 1
#endif

namespace fastloader::os {

// Descriptors

// Owns a file descriptor, or on Windows a handle. Idle workers give up every descriptor but those
// owned this way.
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
  // The caller owns it from now on.
  int release();

 private:
  int number_ = -1;
};

bool is_own_descriptor(int number);
void close_descriptor(int number);

// Files

struct FileStatus {
  std::uint64_t size_bytes;
  std::uint64_t device, inode;
  std::uint64_t written_ns, changed_ns;  // The last write, and the last change of any kind.
};

// No write from now on gets an earlier stamp than this.
std::uint64_t file_clock_ns();
// Whether a write after status_of() is sure to get a new stamp, even within one tick of that clock.
bool stamps_every_write(const std::string& path);

// Whether the path starts from the working directory.
bool is_relative(const std::string& path);

// Empty if there is no such file.
std::optional<FileStatus> status_of(const std::string& path);
FileStatus status_of(int descriptor);
// Of a path that has no status: whether it, or a folder of it, is a link that leads nowhere.
bool is_behind_broken_link(std::string path);

// An empty descriptor if there is no such file.
Descriptor open_to_read(const std::string& path);
Descriptor duplicate(int descriptor);

// Reads less than `size_bytes` only at the end of the file. On Windows it moves the file's offset.
std::size_t read_at(int descriptor, std::uint64_t offset, std::byte* into, std::size_t size_bytes);

// Reads what the system has in memory, which may be nothing, and never waits for a disk.
std::size_t read_cached_at(int descriptor, std::uint64_t offset, std::byte* into,
                           std::size_t size_bytes);

// Starts to bring a range into the page cache, without waiting for it.
void will_read(int descriptor, std::uint64_t offset, std::size_t size_bytes);
#ifdef FASTLOADER_LINUX
constexpr bool kTakesAdvice = true;  // Whether that can be relied on.
#else
constexpr bool kTakesAdvice = false;
#endif

void write_at(int descriptor, std::uint64_t offset, const std::byte* from, std::size_t size_bytes);

// An advisory lock that ends with its holder, and keeps other threads out too. Never waits: there
// is no value while another has it, and an empty one if the folder is gone.
std::optional<Descriptor> try_lock_folder(const std::string& folder);
void unlock_folder(Descriptor lock);

// How many files may stay open between reads.
std::size_t open_files_allowed();

// Whether no other file can be put in the place of one that is open, nor its folder be moved.
#ifdef _WIN32
constexpr bool kOpenFilesStay = true;
#else
constexpr bool kOpenFilesStay = false;
#endif

// A function of a shared library or of one that it links, or null. The library stays loaded.
void* library_symbol(const std::string& library, const char* name);

// Shared memory

#ifdef FASTLOADER_LINUX
constexpr bool kCanDiscard = true;  // Whether Mapping::discard frees anything.
#else
constexpr bool kCanDiscard = false;
#endif

// Whether write_at() fills new shared memory, which takes half as long as it does through a
// mapping.
constexpr bool kFillsByWriting = kCanDiscard;

// Mappings begin at multiples of this.
std::size_t page_bytes();

enum class Extent {
  kWhole,    // All of it may be touched.
  kSparse,   // Only what reserve() or Mapping::commit() has covered.
  kGrowing,  // Like kSparse, and reserve() may go beyond the size, up to growth_limit_bytes().
};

// Zeroed memory with no name, which vanishes with its last descriptor and mapping.
Descriptor shared_memory(const char* label, std::uint64_t size_bytes, Extent extent);
std::uint64_t growth_limit_bytes();

// Backs a range with memory, so that a shortage is an error here and not a SIGBUS later.
void reserve(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes);

// Like Mapping::discard, for a range that this process has not mapped.
void discard(const Descriptor& file, std::uint64_t offset, std::uint64_t size_bytes);

// Whether other processes that map the file see what is written to a mapping.
enum class Writes { kShared, kPrivate };

// A readable and writable view of shared memory.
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

  // Lets a range of memory that is not Extent::kWhole be touched. Unlike reserve(), it costs
  // nothing where the system gives pages out as they are touched.
  void commit(std::size_t offset, std::size_t size_bytes) const;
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

// How long the calling thread has waited for a CPU in all. Zero where the system does not say.
double queued_s();

// A number that threads can sleep on. It may lie in zeroed shared memory.
struct Word : std::atomic<std::uint32_t> {
  using std::atomic<std::uint32_t>::operator=;
#ifdef _WIN32
  std::array<std::atomic<std::uint32_t>, 63> sleepers;
#endif
};

// Sleeps while `word == expected`, also across processes. May return early, as on a signal.
// A negative timeout is no limit.
void wait_while(Word& word, std::uint32_t expected, double timeout_s);
void wake_all(Word& word);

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

// FASTLOADER_PER_THREAD(Type) is the calling thread's own object, one for each place where it is
// written. It stands for thread_local, whose objects MinGW frees before it runs their destructors.
#define FASTLOADER_PER_THREAD(...) ::fastloader::os::per_thread<__VA_ARGS__>([] {})

#ifdef _WIN32
std::uint32_t new_thread_key(void (*destroy)(void*));
void* thread_value(std::uint32_t key);
void set_thread_value(std::uint32_t key, void* value);

template <class Type, class Place>
Type& per_thread(Place) {
  static const auto key = new_thread_key([](void* value) { delete static_cast<Type*>(value); });
  if (void* known = thread_value(key)) return *static_cast<Type*>(known);
  auto made = std::make_unique<Type>();
  set_thread_value(key, made.get());
  return *made.release();
}
#else
template <class Type, class Place>
Type& per_thread(Place) {
  thread_local Type value;
  return value;
}
#endif

}  // namespace fastloader::os
