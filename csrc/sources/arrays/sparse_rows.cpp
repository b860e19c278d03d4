#include "sources/arrays/sparse_rows.h"

#include <algorithm>
#include "os/os.h"

namespace fastloader::read {
namespace {

constexpr std::int64_t kRoundEntries = 1 << 20;
constexpr std::int64_t kColumnBytes = sizeof(std::int64_t);

BoxReader reader_of(const std::shared_ptr<ChunkMap>& map, const std::shared_ptr<ChunkCache>& cache,
                    Element output) {
  const Converter converter(map->layout().element, {output, {}, {}, {}, false}, {1});
  return {std::make_shared<JoinedArray>(std::vector{map}, cache, true), {1}, &converter, true};
}

// As in SciPy, entries in the same column add up.
template <class Value>
void add_entries(const std::byte* values, const std::int64_t* columns, std::int64_t count,
                 std::byte* dense) {
  const auto* from = reinterpret_cast<const Value*>(values);
  auto* to = reinterpret_cast<Value*>(dense);
  for (std::int64_t i = 0; i < count; ++i) to[columns[i]] += from[i];
}

void add_flags(const std::byte* values, const std::int64_t* columns, std::int64_t count,
               std::byte* dense) {
  for (std::int64_t i = 0; i < count; ++i) dense[columns[i]] |= values[i];
}

auto* adder_for(Element element) {
  if (element.scalar == Scalar::kOpaque || element.scalar == Scalar::kFloat16) {
    throw std::invalid_argument("a sparse matrix cannot have such elements");
  }
  if (element.scalar == Scalar::kBool) return add_flags;
  if (element.scalar == Scalar::kFloat32) return add_entries<float>;
  if (element.scalar == Scalar::kFloat64) return add_entries<double>;
  if (element.size_bytes == 1) return add_entries<std::uint8_t>;
  if (element.size_bytes == 2) return add_entries<std::uint16_t>;
  return element.size_bytes == 4 ? add_entries<std::uint32_t> : add_entries<std::uint64_t>;
}

}  // namespace

SparseRows::SparseRows(const ChunkMap& map, const std::shared_ptr<ChunkCache>& cache)
    : layout_(map.layout()),
      starts_(map.sparse()->starts),
      values_(reader_of(map.sparse()->values, cache, layout_.element)),
      columns_(reader_of(map.sparse()->columns, cache, {Scalar::kInt64, kColumnBytes, 0})) {}

BoxList SparseRows::boxes(const std::int64_t* rows, std::size_t count,
                          std::int64_t entry_bytes) const {
  BoxList list;
  std::int64_t entries = 0;
  for (const std::int64_t* row = rows; row < rows + count; entries += entries_in(*row++)) {
    if (entries_in(*row) == 0) continue;
    list.starts.push_back(starts_[*row]);
    list.counts.push_back(entries_in(*row));
    list.steps.push_back(1);
    list.offsets.push_back(entries * entry_bytes);
  }
  return list;
}

void SparseRows::read(const std::vector<std::int64_t>& rows, Counters& counters,
                      const std::atomic<bool>* cancelled,
                      const std::function<void(std::size_t, const std::byte*)>& use) const {
  const auto value_bytes = static_cast<std::int64_t>(layout_.element.size_bytes);
  const std::int64_t width = layout_.shape[1];
  const auto add = adder_for(layout_.element);
  auto& buffers = FASTLOADER_PER_THREAD(std::array<Buffer, 3>);
  Buffer &values = buffers[0], &columns = buffers[1], &dense = buffers[2];
  dense.resize(width * value_bytes);
  for (std::size_t first = 0, end = 0; first < rows.size(); first = end) {
    std::int64_t entries = 0;
    while (end < rows.size() && entries < kRoundEntries) entries += entries_in(rows[end++]);
    const auto fetch = [&](const BoxReader& reader, Buffer& into, std::int64_t entry_bytes) {
      const BoxList list = boxes(&rows[first], end - first, entry_bytes);
      gather(reader, list.boxes({entry_bytes}, into.resize(entries * entry_bytes)), counters,
             cancelled);
    };
    fetch(values_, values, value_bytes);
    fetch(columns_, columns, kColumnBytes);
    if (is_set(cancelled)) return;
    const std::byte* value = values.data();
    const auto* column = reinterpret_cast<const std::int64_t*>(columns.data());
    for (std::size_t i = first; i < end; ++i) {
      const std::int64_t count = entries_in(rows[i]);
      const auto is_outside = [width](std::int64_t at) { return at < 0 || at >= width; };
      if (const auto* bad = std::find_if(column, column + count, is_outside);
          bad < column + count) {
        throw ReadError("Cannot read row " + std::to_string(rows[i]) + " of " + layout_.name +
                            ": it has an entry in column " + std::to_string(*bad) + " of " +
                            std::to_string(width) + ", so it is damaged.",
                        ReadError::Kind::kDamaged, true);
      }
      std::memset(dense.data(), 0, dense.size());
      add(value, column, count, dense.data());
      use(i, dense.data());
      value += count * value_bytes;
      column += count;
    }
  }
  for (Buffer* buffer : {&values, &columns, &dense}) buffer->release_if_large();
}

std::vector<Upcoming> SparseRows::upcoming(const std::vector<std::int64_t>& rows,
                                           const std::shared_ptr<Counters>& counters) const {
  std::vector<std::size_t> filled;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (entries_in(rows[i]) > 0) filled.push_back(i);
  }
  const BoxList list = boxes(rows.data(), rows.size(), 0);
  std::vector<Upcoming> chunks;
  for (const BoxReader* reader : {&values_, &columns_}) {
    for (Upcoming& chunk : reader->upcoming(list.boxes({0}, nullptr), counters)) {
      chunk.renumber([&](std::size_t box) { return filled[box]; });
      chunks.push_back(std::move(chunk));
    }
  }
  return chunks;
}

}  // namespace fastloader::read
