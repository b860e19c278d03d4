// An operation that the sources know nothing of gives the same batch behind each of them.
#include <stdlib.h>

#include <filesystem>
#include <fstream>

#include "ops/convert_operation.h"
#include "read_test_kit.h"
#include "sources/arrays/array_source.h"
#include "sources/file_source.h"
#include "sources/records/mds_shard.h"
#include "sources/records/record_source.h"

namespace {

using namespace fastloader;
using namespace fastloader::read;
using namespace fastloader::read::test;
using Steps = std::vector<std::shared_ptr<const Operation>>;

constexpr std::int64_t kSamples = 5, kLength = 16, kKept = 4;
constexpr std::uint64_t kSeed = 11;
const Element kByte{Scalar::kUint8, 1, 0}, kWord{Scalar::kUint16, 2, 0};

// Keeps some elements in a row, from a random start.
class RandomCrop : public Operation {
 public:
  explicit RandomCrop(std::size_t element_bytes) : element_bytes_(element_bytes) {}
  std::size_t input_bytes() const override { return kLength * element_bytes_; }
  std::size_t output_bytes() const override { return kKept * element_bytes_; }
  void run(ByteView input, std::uint64_t draw, std::byte* output) const override {
    std::memcpy(output, input.data + draw % (kLength - kKept) * element_bytes_, output_bytes());
  }

 private:
  std::size_t element_bytes_;
};

std::shared_ptr<Operation> doubling(std::int64_t length) {
  return std::make_shared<ConvertOperation>(kByte, Conversion{kWord, {2}, {}, {}, false},
                                            std::vector{length});
}

std::string sample(std::int64_t index) {
  std::string bytes;
  for (std::int64_t i = 0; i < kLength; ++i) bytes += static_cast<char>(index * kLength + i);
  return bytes;
}

std::vector<std::shared_ptr<BatchSource>> sources(const std::string& folder, const Chain& chain) {
  const auto storage = local_storage();
  const auto counters = std::make_shared<Counters>();
  const auto all = std::make_shared<std::string>();
  std::vector<std::string> names;
  std::vector<std::uint32_t> table{kSamples};
  for (std::int64_t index = 0; index <= kSamples; ++index) {
    table.push_back(4 * (kSamples + 2) + index * kLength);
    if (index == kSamples) break;
    std::ofstream(names.emplace_back(folder + "/" + std::to_string(index))) << "H" << sample(index);
    *all += sample(index);
  }
  const std::string shard = folder + "/shard";
  std::ofstream(shard) << std::string(reinterpret_cast<char*>(table.data()), 4 * table.size())
                       << *all;

  const Layout layout{"",  1, {kSamples, kLength}, {kSamples, kLength}, {kLength, 1}, 0, kByte,
                      "0", {}};
  const auto map = memory_map(layout, reinterpret_cast<const std::byte*>(all->data()), all);
  const auto array = std::make_shared<JoinedArray>(std::vector{map}, nullptr, false);
  const Schema schema{{kLength}, {{"x", 0, Encoding::kBareArray, "|u1", 1, {kLength}, 0}}};
  const ShardFile file{storage, shard, shard, storage->version(shard),
                       std::make_shared<Schema>(schema)};
  const std::shared_ptr<const Shard> records =
      std::make_shared<MdsShard>(file, kSamples, table.back(), std::nullopt, table.back());
  return {
      std::make_shared<FileSource>(storage, names, "H", chain, counters),
      std::make_shared<ArraySource>(
          std::vector<ArraySource::Field>{{array, {1, kLength}, chain, false}},
          ArraySource::Grid{{kSamples}, {1}, {}}, counters),
      std::make_shared<RecordSource>(std::make_shared<RecordReader>(std::vector{records}, counters),
                                     std::vector<RecordField>{{"|u1", {kLength}, chain}})};
}

void each_source_runs(const std::string& folder, const Steps& steps, std::size_t crop_at) {
  for (const auto& source : sources(folder, Chain(kLength, steps))) {
    std::vector<std::uint16_t> batch(3 * kKept);
    const BatchRequest request{{4, 0, 2}, kSeed, {reinterpret_cast<std::byte*>(batch.data())}};
    require(source->field_bytes() == std::vector<std::size_t>{2 * kKept}, "the chain's size");
    source->fill(request);
    for (std::size_t at = 0; at < batch.size(); ++at) {
      const std::int64_t index = request.indices[at / kKept];
      const auto start = mix(draw_of(kSeed, index), crop_at) % (kLength - kKept);
      require(batch[at] == 2 * (index * kLength + start + at % kKept), "the sample's own crop");
    }
  }
}

}  // namespace

int main() {
  std::string folder = std::filesystem::temp_directory_path() / "fastloader-ops-XXXXXX";
  require(mkdtemp(folder.data()), "a temporary folder");
  each_source_runs(folder, {doubling(kLength), std::make_shared<RandomCrop>(2)}, 1);
  each_source_runs(folder, {std::make_shared<RandomCrop>(1), doubling(kKept)}, 0);
  std::filesystem::remove_all(folder);
  try {
    Chain(kLength, {std::make_shared<RandomCrop>(1), doubling(kLength)});
    require(false, "operations that do not fit are refused");
  } catch (const std::invalid_argument&) {
  }
}
