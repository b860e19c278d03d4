// The datasets, as the native lane sees them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "pool/batch_source.h"
#include "read/box_reader.h"

namespace fastloader::read {

// Sample i is a box of each array, at the i-th point of a grid over the leading axes.
class ArraySource final : public BatchSource {
 public:
  struct Grid {
    std::vector<std::int64_t> counts, steps;
    std::vector<std::int64_t> origin;  // Empty for zeros. Only with one field.
  };

  ArraySource(std::vector<BoxReader> fields, Grid grid, std::shared_ptr<Counters> counters);

  std::vector<std::size_t> field_bytes() const override;
  void fill(const BatchRequest& request) override;
  // As fill(), for a caller whose neighbouring batches may be far behind.
  void read(const BatchRequest& request);

  // See ReadAhead.
  std::uint64_t announce(const std::vector<std::int64_t>& indices);
  void retire(std::uint64_t ticket) { read_ahead_.retire(ticket); }

 private:
  void read(const BatchRequest& request, bool is_native_lane);
  std::vector<std::int64_t> starts(const BoxReader& field,
                                   const std::vector<std::int64_t>& indices) const;
  void guess_if_in_order(const std::vector<std::int64_t>& indices, bool is_native_lane);

  std::vector<BoxReader> fields_;
  Grid grid_;
  std::int64_t length_ = 1;
  std::shared_ptr<Counters> counters_;
  ReadAhead read_ahead_;
};

// A .npy file for each sample. A file that does not begin with `header` is a ReadError.
class FileSource final : public BatchSource {
 public:
  FileSource(std::vector<std::string> paths, std::string header, Converter converter,
             std::shared_ptr<Counters> counters);

  std::vector<std::size_t> field_bytes() const override { return {converter_.output_bytes()}; }
  void fill(const BatchRequest& request) override;

 private:
  void read_file(const std::string& path, std::byte* output) const;

  std::vector<std::string> paths_;
  std::string header_;
  Converter converter_;
  std::shared_ptr<Counters> counters_;
};

// Sources with the same fields, end to end.
class ConcatSource final : public BatchSource {
 public:
  ConcatSource(std::vector<std::shared_ptr<BatchSource>> sources, std::vector<std::int64_t> ends);

  std::vector<std::size_t> field_bytes() const override { return field_bytes_; }
  void fill(const BatchRequest& request) override;

 private:
  std::vector<std::shared_ptr<BatchSource>> sources_;
  std::vector<std::int64_t> ends_;
  std::vector<std::size_t> field_bytes_;
};

}  // namespace fastloader::read
