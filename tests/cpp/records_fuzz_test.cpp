// Mutates MDS shards, the pickles in them and ArrayRecord files, and reads the results. Anything
// but values or one of our errors fails. Checksums are made to fit, or no mutation would get past
// them. Usage: records_fuzz_test [rounds] [seed]
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "sources/records/array_record_shard.h"
#include "sources/records/mds_shard.h"
#include "sources/records/record_reader.h"

namespace {

using namespace fastloader;
using namespace fastloader::read;
using Bytes = std::string;

// Small arrays as NumPy pickles them: protocols 2, 4 and 5, transposed, and of times.
const char* const kPickles[] = {
    "8002636e756d70792e5f636f72652e6d756c746961727261790a5f7265636f6e7374727563740a7100636e756d70"
    "790a6e6461727261790a71014b00857102635f636f646563730a656e636f64650a71035801000000627104580600"
    "00006c6174696e317105867106527107877108527109284b014b024b034b0287710a636e756d70790a6474797065"
    "0a710b58020000007531710c898887710d52710e284b0358010000007c710f4e4e4e4affffffff4affffffff4b00"
    "74711062896803580c000000000102030405060708090a0b71116805867112527113747114622e",
    "80049599000000000000008c166e756d70792e5f636f72652e6d756c74696172726179948c0c5f7265636f6e7374"
    "727563749493948c056e756d7079948c076e6461727261799493944b0085944301629487945294284b014b024b03"
    "4b02879468038c0564747970659493948c02753194898887945294284b038c017c944e4e4e4affffffff4affffff"
    "ff4b0074946289430c000102030405060708090a0b947494622e",
    "80059584000000000000008c136e756d70792e5f636f72652e6e756d65726963948c0b5f66726f6d627566666572"
    "94939428960c00000000000000000102030405060708090a0b948c056e756d7079948c0564747970659493948c02"
    "753194898887945294284b038c017c944e4e4e4affffffff4affffffff4b007494624b024b034b0287948c014394"
    "749452942e",
    "8005958c000000000000008c136e756d70792e5f636f72652e6e756d65726963948c0b5f66726f6d627566666572"
    "94939428960c00000000000000000102030405060708090a0b948c056e756d7079948c0564747970659493948c02"
    "753194898887945294284b038c017c944e4e4e4affffffff4affffffff4b007494624b024b034b0287948c014b94"
    "4b014b004b028794749452942e",
    "8003636e756d70792e5f636f72652e6d756c746961727261790a5f7265636f6e7374727563740a7100636e756d70"
    "790a6e6461727261790a71014b008571024301627103877104527105284b014b02857106636e756d70790a647479"
    "70650a710758020000004d387108898887710952710a284b0458010000003c710b4e4e4e4affffffff4affffffff"
    "4b004e2843026e73710c4b014b014b0174710d86710e74710f628943100000000000000000010000000000000071"
    "10747111622e",
};

std::mt19937_64 luck;
int mutations_left = 0;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

bool mutates(int one_in) { return mutations_left > 0 && luck() % one_in == 0 && mutations_left--; }

std::uint64_t fuzzed(std::uint64_t value) {
  if (!mutates(40)) return value;
  const std::uint64_t power = std::uint64_t{1} << luck() % 64;
  const std::uint64_t choices[] = {0, value + 1, value - 1, power, power - 1, 0 - power, luck()};
  return choices[luck() % std::size(choices)];
}

Bytes fuzzed(Bytes bytes) {
  while (!bytes.empty() && mutates(8)) {
    const std::size_t at = luck() % bytes.size(), size = 1 + luck() % 8;
    const auto kind = luck() % 5;
    if (kind == 0) bytes[at] = static_cast<char>(luck());
    if (kind == 1) bytes[at] = bytes[luck() % bytes.size()];
    if (kind == 2) bytes.erase(at, size);
    if (kind == 3) bytes.insert(at, bytes.substr(luck() % bytes.size(), size));
    if (kind == 4) bytes.replace(at, size, size, '\xff');
  }
  return bytes;
}

Bytes little(std::uint64_t value, int size) {
  Bytes bytes;
  for (int i = 0; i < size; ++i) bytes += static_cast<char>(value >> 8 * i);
  return bytes;
}

Bytes varint(std::uint64_t value) {
  Bytes bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

ByteView view(const Bytes& bytes) {
  return {reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()};
}

class OneFile : public Storage {
 public:
  OneFile(Bytes bytes, bool is_slow) : bytes_(std::move(bytes)), is_slow_(is_slow) {}
  Version version(const std::string&) override { return 1; }
  std::uint64_t file_bytes(const std::string&, Version) override { return bytes_.size(); }
  bool is_slow() const override { return is_slow_; }
  void read(Read* reads, std::size_t count) override {
    for (const Read* r = reads; r != reads + count; ++r) {
      require(r->offset >= 0 && r->offset + r->size_bytes <= bytes_.size(), "a read in the file");
      std::memcpy(r->into, bytes_.data() + r->offset, r->size_bytes);
    }
  }

 private:
  Bytes bytes_;
  bool is_slow_;
};

class CheckingSink : public Sink {
 public:
  void accept(std::size_t, const Sample& sample, std::vector<Target>& targets) override {
    for (const Value& value : sample.values) {
      if (value.form == Form::kArray) {
        const std::uint64_t elements = array_bytes(value.shape, 1).value();
        require(elements ? value.span.size % elements == 0 : value.span.size == 0, "a shape");
        ++arrays;
      }
      targets.push_back({buffers_.emplace_back(new std::byte[value.span.size]).get()});
    }
  }
  int arrays = 0;

 private:
  std::vector<std::unique_ptr<std::byte[]>> buffers_;
};

// Its "snappy" leaves bytes as they are.
std::size_t copy_as_decoder(Codec, ByteView input, std::byte* output, std::size_t capacity) {
  if (input.size != capacity) throw damage("another size");
  std::memcpy(output, input.data, capacity);
  return capacity;
}

ShardFile shard_file(const Bytes& bytes, Schema schema) {
  return {std::make_shared<OneFile>(bytes, luck() % 2), "file", "file", 1,
          std::make_shared<Schema>(std::move(schema))};
}

std::shared_ptr<Shard> mds_shard() {
  const std::int64_t window = luck() % 2;
  const Schema schema{{0, 0, 0, 2},
                      {{"a", 0, Encoding::kPickle, "", 1, {}, window},
                       {"b", 1, Encoding::kTaggedArray, "", 1, {}, 0},
                       {"c", 2, Encoding::kShapedArray, "<i2", 2, {}, 0},
                       {"d", 3, Encoding::kBareArray, "|u1", 1, {2}, 0}}};
  constexpr int kRecords = 2;
  Bytes header = little(fuzzed(kRecords), 4), body;
  for (int i = 0; i <= kRecords; ++i) {
    header += little(fuzzed(4 * (kRecords + 2) + body.size()), 4);
    if (i == kRecords) break;
    Bytes pickle;
    for (const char* hex = kPickles[luck() % std::size(kPickles)]; *hex; hex += 2)
      pickle += static_cast<char>(std::stoi(Bytes(hex, 2), nullptr, 16));
    const Bytes columns[] = {fuzzed(fuzzed(fuzzed(pickle))),
                             fuzzed("\x22\x08\x02\x01" + Bytes(8, 7)),
                             fuzzed("\x07" + little(fuzzed(300), 8) + Bytes(600, 1))};
    for (const Bytes& column : columns) body += little(fuzzed(column.size()), 4);
    body += columns[0] + columns[1] + columns[2] + "xy";
  }
  const Bytes file = header + body;
  return std::make_shared<MdsShard>(shard_file(file, schema), kRecords, file.size(),
                                    luck() % 2 ? std::optional(Codec::kSnappy) : std::nullopt,
                                    file.size());
}

Bytes chunk(const std::vector<Bytes>& records, bool is_compressed) {
  Bytes sizes, values;
  for (const Bytes& record : records) {
    sizes += varint(fuzzed(record.size()));
    values += record;
  }
  const std::size_t decoded_bytes = values.size();
  if (is_compressed) {
    sizes = varint(fuzzed(sizes.size())) + sizes;
    values = varint(fuzzed(values.size())) + values;
  }
  const Bytes data = little(fuzzed(is_compressed ? 's' : 0), 1) + varint(fuzzed(sizes.size())) +
                     sizes + (mutates(4) ? fuzzed(values) : values);
  const auto hash = [](const Bytes& b) {
    return little(riegeli::new_hash().add(view(b)).value(), 8);
  };
  const Bytes header = little(fuzzed(data.size()), 8) + hash(data) + little(fuzzed('r'), 1) +
                       little(fuzzed(records.size()), 7) + little(fuzzed(decoded_bytes), 8);
  return hash(header) + header + data;
}

Bytes message(std::uint64_t first, std::uint64_t second, std::uint64_t third) {
  return "\x08" + varint(fuzzed(first)) + "\x10" + varint(fuzzed(second)) + "\x18" +
         varint(fuzzed(third));
}

std::shared_ptr<Shard> array_record_shard() {
  const bool is_compressed = luck() % 2;
  Bytes file(64, 0);
  std::vector<Bytes> footer(1);
  for (const std::size_t count : {1, 3}) {
    footer.push_back(message(file.size(), 200 * count, count));
    file += chunk(std::vector<Bytes>(count, Bytes(200, 'r')), is_compressed);
  }
  const Bytes summary = message(1, 2, 4);
  footer[0] = "\x0a" + varint(fuzzed(summary.size())) + summary;
  const Bytes postscript = message(file.size(), 0x71930e704fdae05e, 0);
  file += chunk(footer, is_compressed);
  file.resize(kBlockBytes + kBlockHeaderBytes);
  file += chunk({postscript}, false);
  file.resize(2 * kBlockBytes);
  const std::int64_t window = luck() % 2;
  ShardFile source =
      shard_file(file, {{}, {{"", 0, Encoding::kBareArray, "|u1", 1, {-1}, window}}});
  auto index = read_array_record_index(*source.storage, "file", 1, file.size());
  return std::make_shared<ArrayRecordShard>(source, std::make_shared<ArrayRecordIndex>(index));
}

// The number of arrays that were read, or -1 for a refusal.
int read_one(bool is_mds) {
  try {
    const RecordReader reader({is_mds ? mds_shard() : array_record_shard()},
                              std::make_shared<Counters>());
    std::vector<std::int64_t> indices(std::min<std::int64_t>(reader.size(), 8));
    std::iota(indices.begin(), indices.end(), 0);
    CheckingSink sink;
    reader.read(indices, luck(), sink);
    return sink.arrays;
  } catch (const ReadError&) {
  }
  return -1;
}

}  // namespace

int main(int argc, char** argv) {
  const long rounds = argc > 1 ? std::atol(argv[1]) : 6000;
  luck.seed(argc > 2 ? std::atol(argv[2]) : 0);
  set_fallback_decoder(copy_as_decoder);
  long refused = 0;
  for (long round = 0; round < rounds; ++round) {
    const int mutations = mutations_left = round % 5;
    const int arrays = read_one(round % 2);
    if (mutations == 0) require(arrays >= 4, "an intact file reads");
    refused += arrays < 0;
  }
  std::printf("%ld files, %ld refused\n", rounds, refused);
  require(refused > rounds / 10, "mutations are noticed");
}
