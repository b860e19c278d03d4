// Storage behind a network: URLs and mounted drives, with or without staging in front.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "storage/staging.h"
#include "storage/storage.h"

namespace fastloader::read {

struct FileFacts {
  Version version = kAbsent;
  std::uint64_t size_bytes = 0;
  bool shows_changes = true;  // A file whose version may outlast its contents is never staged.
};

struct Range {
  const std::string* name;
  Version version;
  std::uint64_t offset;
  std::size_t size_bytes;
  std::byte* into;
};

// Where the files really are. Called by many threads at once.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::vector<FileFacts> describe(const std::vector<const std::string*>& names) = 0;
  // Has all in flight at once. Returns the name of a file that is not of its version, or null.
  virtual const std::string* fetch(const std::vector<Range>& ranges) = 0;
  // Whether describe() is so cheap that its answers need not be remembered.
  virtual bool describes_quickly() const { return false; }
};

// Paths on a mounted drive.
std::shared_ptr<Backend> drive_backend();

class SlowStorage : public Storage {
 public:
  // `staging` may be null. What the backend has said of a file is believed for `facts_lifetime_s`,
  // which bounds how long a reader that never calls refresh() can miss a change.
  SlowStorage(std::shared_ptr<Backend> backend, std::shared_ptr<Staging> staging,
              double facts_lifetime_s = 300);
  ~SlowStorage() override;

  FileFacts facts(const std::string& name);
  // From now on, the backend is asked again about each file before that is read.
  void refresh() { ++generation_; }

  Version version(const std::string& name) override { return facts(name).version; }
  std::uint64_t file_bytes(const std::string& name, Version version) override;
  void look_up(const std::string* const* names, std::size_t count) override;
  void prove_absent(const std::string& name, const std::string& witness, Version known) override;
  void read(Read* reads, std::size_t count) override;
  bool is_slow() const override { return true; }

 private:
  class Memory;

  Memory& memory();
  void read_through_staging(const std::vector<Range>& ranges,
                            const std::vector<std::uint64_t>& file_sizes);
  void fetch(std::vector<Range> ranges);
  void fetch_at_once(const std::vector<Range>& ranges);
  [[noreturn]] void throw_changed(const std::string& name);

  std::shared_ptr<Backend> backend_;
  std::shared_ptr<Staging> staging_;
  double facts_lifetime_s_;
  std::atomic<Memory*> memory_;
  std::atomic<std::uint64_t> generation_{1};
};

}  // namespace fastloader::read
