#include "pool/native_worker.h"

#include <algorithm>
#include <deque>
#include "os/compiler.h"

namespace fastloader {
namespace {

// Each block is twice the last, so that there are few, and batches of like size use like slots.
class RingArena : public Arena {
 public:
  explicit RingArena(Port& port) : port_(port) {}

  std::byte* allocate(std::size_t size_bytes, std::byte* field) override {
    const std::lock_guard lock(mutex_);
    if (blocks.empty() || size_bytes > block_bytes_ - used_bytes_) {
      const bool is_large = block_bytes_ >= kLargeBytes && blocks.size() < kManyBlocks;
      block_bytes_ = std::max(is_large ? kLargeBytes : 2 * block_bytes_, kSmallLeafBytes);
      while (block_bytes_ < size_bytes) block_bytes_ *= 2;
      blocks.push_back(port_.acquire(block_bytes_));
      used_bytes_ = 0;
    }
    const VaryingValue value{blocks.size() - 1, used_bytes_, size_bytes};
    std::memcpy(field, &value, sizeof value);
    used_bytes_ += size_bytes;
    return blocks.back().data() + value.offset;
  }

  std::deque<Lease> blocks;

 private:
  // From here on they stay as large, which wastes less, unless there get to be many.
  static constexpr std::size_t kLargeBytes = 4 << 20, kManyBlocks = 64;

  Port& port_;
  std::mutex mutex_;
  std::size_t block_bytes_ = 0, used_bytes_ = 0;
};

std::vector<std::int64_t> indices_in(const std::string& task) {
  std::vector<std::int64_t> indices(task.size() / sizeof(std::int64_t));
  if (!indices.empty())
    std::memcpy(indices.data(), task.data(), indices.size() * sizeof(std::int64_t));
  return indices;
}

std::vector<std::string> files_of(const BatchSource& source, const std::string* task) {
  std::vector<std::string> paths;
  if (!task) return paths;
  for (const std::int64_t index : indices_in(*task)) {
    if (std::string path = source.file_of(index); !path.empty()) paths.push_back(std::move(path));
  }
  return paths;
}

}  // namespace

NativeWorker::NativeWorker(Port port, std::shared_ptr<SharedBatch> first_batch)
    : port_(std::move(port)),
      first_batch_(std::move(first_batch)),
      thread_(std::make_unique<std::thread>([this] { run(); })) {}

void NativeWorker::join() {
  // A fork copies this object, but not its thread.
  if (pid_ != os::process_id()) {
    static_cast<void>(thread_.release());
    // Nor the waiters on its condition variable, for which the destructor would wait.
    static_cast<void>(new auto(first_batch_));
  }
  if (thread_ && thread_->joinable()) thread_->join();
}

void NativeWorker::run() {
  os::block_signals();
  os::yield_to_waker();
  std::uint64_t pass_seed = 0;
  std::unique_ptr<read::FilesAhead> next_files;
  for (;;) {
    Header header{Kind::kError, -1, 0, {}};
    DrawnSoFar before{seed_, draws_.generators.torch.drawn, draws_.generators.python.drawn, -1};
    try {
      const Message message = *port_.receive(-1);
      header = message.header;
      before.position = header.position;
      if (header.kind != Kind::kTask || port_.cancelled()) next_files.reset();
      if (header.kind == Kind::kExit) return;
      if (header.kind == Kind::kTask) {
        if (!port_.cancelled()) fill(message, pass_seed, before, next_files);
        continue;
      }
      if (header.kind == Kind::kSeed) {
        DrawnSoFar wanted{};
        std::memcpy(&wanted, message.body.data(), std::min(sizeof wanted, message.body.size()));
        draws_.seed(seed_ = wanted.seed, wanted.torch_words, wanted.python_words);
        is_seeded_ = true;
        continue;
      }
      if (header.kind == Kind::kHelp) {
        first_batch_->help(port_.cancelled());
        continue;
      }
      pass_seed = static_cast<std::uint64_t>(header.position);
      if (header.kind != Kind::kBegin) port_.send({Kind::kDone, header.position, 0, {}}, {}, {});
    } catch (const std::exception& error) {
      first_batch_->give_up(header.position);
      std::string body(reinterpret_cast<const char*>(&before), sizeof before);
      body += std::string_view(error.what()).substr(0, 4096);
      port_.send({Kind::kError, header.position, 0, {}}, body, {});
    }
  }
}

// A lap takes system calls, so quick batches share one.
double NativeWorker::queued_lap_s() {
  constexpr double kLapS = 0.005;
  const double now_s = os::monotonic_s();
  if (now_s < next_lap_at_s_) return 0;
  next_lap_at_s_ = now_s + kLapS;
  const double before_s = std::exchange(queued_s_, std::max(queued_s_, os::queued_s()));
  return queued_s_ - before_s;
}

void NativeWorker::fill(const Message& task, std::uint64_t pass_seed, const DrawnSoFar& drawn,
                        std::unique_ptr<read::FilesAhead>& next_files) {
  const double start_s = os::monotonic_s();
  BatchSource& source = *source_;
  BatchRequest request;
  request.indices = indices_in(task.body);
  if (request.indices.empty()) throw std::invalid_argument("its indices are not plain integers");
  request.pass_seed = pass_seed;
  request.position = task.header.position;
  request.cancelled = &port_.cancelled();
  RingArena arena(port_);
  request.arena = &arena;
  request.draws = &draws_;
  read::BatchFiles files([&] { return files_of(source, &task.body); },
                         [&] { return files_of(source, port_.next_task()); }, next_files, drive_);
  request.files = &files;

  std::vector<Lease> large;
  std::vector<std::vector<std::byte>> small;
  for (const std::size_t sample_bytes : source.field_bytes()) {
    std::size_t size_bytes = 0;
    if (os::product_overflows(sample_bytes, request.indices.size(), &size_bytes)) {
      throw std::length_error("a batch larger than memory");
    }
    request.outputs.push_back(size_bytes < kSmallLeafBytes
                                  ? small.emplace_back(size_bytes).data()
                                  : large.emplace_back(port_.acquire(size_bytes)).data());
  }
  const Generators before = draws_.generators;
  draws_.begin_batch();
  try {
    first_batch_->fill(task.header.position, source, request);
  } catch (const std::exception&) {
    // So that the batches after an error are torch's too.
    draws_.generators = before;
    source.draw_until_failure(request);
    throw;
  }
  if (port_.cancelled()) return;

  std::string body;
  for (const auto& field : small) {
    body.append(reinterpret_cast<const char*>(field.data()), field.size());
  }
  if (is_seeded_) body.append(reinterpret_cast<const char*>(&drawn), sizeof drawn);
  std::vector<Lease*> slots;
  for (Lease& lease : large) slots.push_back(&lease);
  for (Lease& lease : arena.blocks) slots.push_back(&lease);
  Header header{Kind::kBatch, task.header.position, 0, {}};
  header.timing.fetch_s = os::monotonic_s() - start_s;
  header.timing.queued_s = queued_lap_s();
  header.timing.files_ahead = static_cast<std::int64_t>(files.taken());
  header.timing.fixed = std::exchange(read::fixed_work(), {});
  port_.send(header, body, slots);
}

}  // namespace fastloader
