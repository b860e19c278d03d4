// Threads gather random boxes and selections from sharded stores, which must give the element at
// each position. Then the shards and LZF streams are damaged, which must give values or a
// ReadError.
#include <stdlib.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "read_test_kit.h"
#include "sources/arrays/array_source.h"
#include "sources/arrays/derived_maps.h"
#include "sources/arrays/selection_source.h"

namespace {

using namespace fastloader;
using namespace fastloader::read;
using namespace fastloader::read::test;
using Luck = std::mt19937_64;

constexpr std::int64_t kShardChunks = 2;  // On each of the two axes.
constexpr std::uint32_t kFill = 0xabababab;
const Element kElement{Scalar::kUint32, 4, 0};

std::int64_t up_to(Luck& luck, std::int64_t most) { return 1 + luck() % most; }

template <class Integer>
void append(std::string& bytes, Integer value) {
  for (std::size_t i = 0; i < sizeof value; ++i) bytes += static_cast<char>(value >> 8 * i);
}

// Literals, and matches for runs of one byte.
std::string encode_lzf(const std::string& plain) {
  std::string packed;
  for (std::size_t at = 0; at < plain.size();) {
    std::size_t run = 0;
    while (at > 0 && run < 200 && at + run < plain.size() && plain[at + run] == plain[at - 1])
      ++run;
    if (run < 3) {
      packed += {'\0', plain[at++]};
      continue;
    }
    packed += static_cast<char>(std::min<std::size_t>(run - 2, 7) << 5);
    if (run >= 9) packed += static_cast<char>(run - 9);
    packed += '\0';
    at += run;
  }
  return packed;
}

std::string mutated(Luck& luck, std::string bytes, std::size_t from) {
  for (auto changes = up_to(luck, 3); changes > 0 && bytes.size() > from; --changes) {
    const std::size_t at = from + luck() % (bytes.size() - from);
    const auto kind = luck() % 8;
    if (kind == 0) {
      bytes.resize(at);
    } else if (kind == 1) {
      bytes.replace(at, 8, 8, '\xff');
    } else {
      bytes[at] = static_cast<char>(luck());
    }
  }
  return bytes;
}

class Store {
 public:
  Store(Luck& luck, std::string folder) : folder_(std::move(folder)), is_packed_(luck() % 2) {
    shape = {up_to(luck, 40), up_to(luck, 12)};
    chunk_ = {up_to(luck, 9), up_to(luck, 6)};
    std::filesystem::create_directory(folder_);
    write("meta", "{}");
    for (std::int64_t y = 0; y * kShardChunks * chunk_[0] < shape[0]; ++y) {
      for (std::int64_t x = 0; x * kShardChunks * chunk_[1] < shape[1]; ++x) {
        write(std::to_string(y) + "." + std::to_string(x), shard(y, x));
      }
    }
  }

  std::uint32_t value(std::int64_t row, std::int64_t column) const {
    return is_written(row / chunk_[0], column / chunk_[1]) ? row / 2 * 100 + column / 3 * 3 : kFill;
  }

  void write(const std::string& name, const std::string& bytes) const {
    std::ofstream(folder_ + "/new", std::ios::binary) << bytes;
    std::filesystem::rename(folder_ + "/new", folder_ + "/" + name);
  }

  std::string shard(std::int64_t y, std::int64_t x) const {
    std::string body, index;
    for (std::int64_t slot = 0; slot < kShardChunks * kShardChunks; ++slot) {
      const auto down = y * kShardChunks + slot / kShardChunks;
      const auto across = x * kShardChunks + slot % kShardChunks;
      std::string plain;
      for (std::int64_t i = 0; i < chunk_[0] * chunk_[1]; ++i) {
        append(plain, value(down * chunk_[0] + i / chunk_[1], across * chunk_[1] + i % chunk_[1]));
      }
      const auto stored = is_packed_ ? encode_lzf(plain) : plain;
      const auto absent = is_written(down, across) ? 0 : ~std::uint64_t{0};
      append(index, body.size() | absent);
      append(index, stored.size() | absent);
      body += stored;
    }
    return body + index;
  }

  std::shared_ptr<JoinedArray> open(std::size_t budget_bytes) const {
    Layout layout{"a store", 1, shape, chunk_, {4 * chunk_[1], 4}, 0, kElement, "", {}};
    append(layout.fill, kFill);
    if (is_packed_) layout.stages = {{Codec::kLzf}};
    const auto storage = local_storage();
    ZarrFiles files{folder_ + "/meta",
                    storage->version(folder_ + "/meta"),
                    folder_ + "/",
                    ".",
                    false,
                    {kShardChunks, kShardChunks},
                    true,
                    false};
    std::vector maps{zarr_map(layout, storage, files, {})};
    return std::make_shared<JoinedArray>(maps, make_cache(budget_bytes), false);
  }

  std::vector<std::int64_t> shape;

 private:
  static bool is_written(std::int64_t down, std::int64_t across) {
    return (down + 2 * across) % 7 != 3;
  }

  std::string folder_;
  bool is_packed_;
  std::vector<std::int64_t> chunk_;
};

void threads_gather_the_right_elements(Luck& luck, const Store& store) {
  const std::vector box{up_to(luck, store.shape[0]), up_to(luck, store.shape[1])};
  const std::vector counts{store.shape[0] - box[0] + 1, store.shape[1] - box[1] + 1};
  const std::size_t budgets[] = {0, 1500, 1 << 20};
  const std::size_t budget_bytes = budgets[luck() % 3];
  const Chain copy(4 * box[0] * box[1], {});
  ArraySource source({{store.open(budget_bytes), box, copy, true}}, {counts, {1, 1}, {}},
                     std::make_shared<Counters>());
  on_threads(3, [&, seed = luck()](int thread) {
    Luck own(seed + thread);
    for (int batch = 0; batch < 6; ++batch) {
      BatchRequest request;
      request.indices.resize(up_to(own, 9));
      for (auto& index : request.indices) index = own() % (counts[0] * counts[1]);
      std::vector<std::uint32_t> values(request.indices.size() * box[0] * box[1]);
      request.outputs = {reinterpret_cast<std::byte*>(values.data())};
      const bool is_announced = thread == 0 && budget_bytes != budgets[1];
      const auto ticket = is_announced ? source.announce(request.indices) : 0;
      source.fill(request);
      source.retire(ticket);
      const std::uint32_t* value = values.data();
      for (const auto index : request.indices) {
        for (std::int64_t i = 0; i < box[0] * box[1]; ++i) {
          const auto row = index / counts[1] + i / box[1], column = index % counts[1] + i % box[1];
          require(*value++ == store.value(row, column), "the element at its position");
        }
      }
    }
  });
}

std::vector<std::int64_t> random_positions(Luck& luck, std::int64_t length) {
  std::vector<std::int64_t> positions;
  for (auto stretches = up_to(luck, 4); stretches > 0; --stretches) {
    const std::int64_t step = up_to(luck, 9) - 5;
    std::int64_t at = luck() % length;
    for (auto left = up_to(luck, 9); left > 0 && at >= 0 && at < length; --left, at += step) {
      positions.push_back(at);
    }
  }
  return positions;
}

// Padded steps of a view with lists on both axes. `value(row, column)` is what is stored.
template <class Value>
void threads_select_the_right_elements(Luck& luck, const std::shared_ptr<JoinedArray>& array,
                                       Value value) {
  const auto rows = random_positions(luck, array->shape()[0]);
  const auto columns = random_positions(luck, array->shape()[1]);
  auto steps = random_positions(luck, 13);
  for (auto& step : steps) step -= 6;
  const auto runs = [](const auto& list) { return runs_of(list.data(), list.size()); };
  const std::int64_t length = rows.size(), width = columns.size();
  const Tile tile{array, {0, 0}, {0, 1}, {runs(rows), runs(columns)}};
  const TiledArray view({length, width}, 4, {tile}, true);
  const SamplePlaces places({{0, length, 0, length}}, {}, {1},
                            {{{runs(steps), {{0, width, 0, 1}}}, false}}, {});
  SelectionSource source(
      {{std::make_shared<TiledArray>(view), 0, Chain(4 * steps.size() * width, {})}},
      std::make_shared<SamplePlaces>(places), std::make_shared<Counters>());
  on_threads(3, [&, seed = luck()](int thread) {
    Luck own(seed + thread);
    BatchRequest request;
    request.indices = random_positions(own, length);
    std::vector<std::uint32_t> values(request.indices.size() * steps.size() * width);
    request.outputs = {reinterpret_cast<std::byte*>(values.data())};
    const auto ticket = source.announce(request.indices);
    source.fill(request);
    source.retire(ticket);
    const std::uint32_t* found = values.data();
    for (const auto time : request.indices) {
      for (const auto step : steps) {
        const auto row = rows[std::clamp<std::int64_t>(time + step, 0, length - 1)];
        for (const auto column : columns) require(*found++ == value(row, column), "a selection");
      }
    }
  });
}

void sparse_rows_are_made_dense(Luck& luck) {
  const std::int64_t rows = up_to(luck, 20), width = up_to(luck, 20);
  std::vector<std::uint32_t> values, columns, dense(rows * width);
  std::vector<std::int64_t> starts{0};
  for (std::int64_t row = 0; row < rows; ++row) {
    for (auto left = luck() % 5 + (row == 0); left > 0; --left) {
      dense[row * width + columns.emplace_back(luck() % width)] += values.emplace_back(luck());
    }
    starts.push_back(values.size());
  }
  const auto map_of = [](const std::vector<std::uint32_t>& entries) {
    const std::vector<std::int64_t> shape{static_cast<std::int64_t>(entries.size())};
    return memory_map({"entries", 2, shape, shape, {4}, 0, kElement, "four", {}},
                      reinterpret_cast<const std::byte*>(entries.data()), nullptr);
  };
  const Layout layout{"a matrix", 3, {rows, width}, {rows, width}, {4 * width, 4}, 0, kElement,
                      "four",     {}};
  const std::vector maps{
      sparse_map(layout, {map_of(values), map_of(columns), starts.data(), nullptr}, starts.size())};
  threads_select_the_right_elements(
      luck, std::make_shared<JoinedArray>(maps, make_cache(0), false),
      [&](auto row, auto column) { return dense[row * width + column]; });
}

void filters_stay_in_their_buffers(Luck& luck) {
  const NumberType types[] = {{'i', 1}, {'u', 2}, {'i', 4}, {'u', 8}, {'i', 8}, {'f', 4}, {'f', 8}};
  const Codec codecs[] = {Codec::kCast, Codec::kDelta, Codec::kScaleOffset};
  int refusals = 0, rounds = scaled(3000);
  for (int round = 0; round < rounds; ++round) {
    const Stage stage{
        codecs[luck() % 3], 0, {types[luck() % 7], types[luck() % 7], 0.5 * (luck() % 4), -3}};
    std::vector<std::byte> input(4 * up_to(luck, 4)), output(4 * up_to(luck, 4));
    for (auto& byte : input) byte = static_cast<std::byte>(luck());
    try {
      decode_chain({stage}, 0, {input.data(), input.size()}, output.data(), output.size());
    } catch (const ReadError&) {
      ++refusals;
    }
  }
  require(refusals > 0 && refusals < rounds, "a filter refuses the wrong sizes, and only those");
}

int refusals_of_damaged_shards(Luck& luck, const Store& store) {
  const std::string sound = store.shard(0, 0);
  const BoxReader reader(store.open(0), store.shape, nullptr, true);
  std::vector<std::byte> output(reader.output_bytes());
  const std::int64_t start[] = {0, 0};
  Counters counters;
  int refusals = 0;
  for (int round = 0; round < 20; ++round) {
    const std::size_t index_start = sound.size() - 16 * kShardChunks * kShardChunks;
    store.write("0.0", mutated(luck, sound, round % 4 ? index_start : 0));
    try {
      reader.read(start, 1, output.data(), counters, nullptr);
    } catch (const ReadError& error) {
      require(std::strstr(error.what(), "0.0"), "an error names the shard");
      ++refusals;
    }
  }
  return refusals;
}

// The buffers have exactly their size, so that a sanitizer sees one byte too many.
bool lzf_decodes(const std::string& packed, std::size_t capacity) {
  const auto* bytes = reinterpret_cast<const std::byte*>(packed.data());
  const std::vector<std::byte> input(bytes, bytes + packed.size());
  std::vector<std::byte> output(capacity);
  try {
    decode_chain({{Codec::kLzf}}, 0, {input.data(), input.size()}, output.data(), capacity);
    return true;
  } catch (const ReadError&) {
    return false;
  }
}

void damaged_lzf_stays_in_its_buffers(Luck& luck) {
  using namespace std::string_literals;
  require(lzf_decodes("\0a\xe0\xff\0"s, 265), "the longest match");
  for (const auto& damaged :
       {"\x20\0"s, "\0a\x20\1"s, "\5ab"s, "\0a\xe0"s, "\0a\xe0\xff\0"s, ""s}) {
    require(!lzf_decodes(damaged, 4), "a match or literal that leaves its buffer");
  }
  int refusals = 0;
  for (int round = 0; round < scaled(5000); ++round) {
    std::string plain;
    while (plain.size() < 60) plain.append(up_to(luck, 20), static_cast<char>(luck()));
    require(lzf_decodes(encode_lzf(plain), plain.size()), "a sound stream");
    refusals += !lzf_decodes(mutated(luck, encode_lzf(plain), 0), plain.size());
  }
  require(refusals > 0, "some streams are refused");
}

}  // namespace

int main() {
  std::string folder = std::filesystem::temp_directory_path() / "fastloader-engine-XXXXXX";
  require(mkdtemp(folder.data()), "a temporary folder");
  Luck luck(0);
  int refusals = 0;
  for (int round = 0; round < scaled(30); ++round) {
    const Store store(luck, folder + "/" + std::to_string(round));
    threads_gather_the_right_elements(luck, store);
    threads_select_the_right_elements(
        luck, store.open(luck() % 2 << 20),
        [&](auto row, auto column) { return store.value(row, column); });
    sparse_rows_are_made_dense(luck);
    refusals += refusals_of_damaged_shards(luck, store);
  }
  require(refusals > 0, "some shards are refused");
  damaged_lzf_stays_in_its_buffers(luck);
  filters_stay_in_their_buffers(luck);
  stop_reading_ahead();
  std::filesystem::remove_all(folder);
}
