// What has a second implementation for other compilers or processors. .ci/arm compares the digests.
#include <random>

#include "codecs/codecs.h"
#include "ops/convert_operation.h"
#include "os/compiler.h"
#include "read_test_kit.h"
#include "storage/highway_hash.h"

namespace {

using namespace fastloader;
using namespace fastloader::read;
using namespace fastloader::read::test;

template <class A, class B, class Result>
void overflows_are_the_compilers() {
  std::vector<std::uint64_t> edges{0, 3, 3'037'000'499, 3'037'000'500};
  for (const int bit : {1, 31, 32, 62, 63}) {
    for (const int step : {-1, 0, 1}) edges.push_back((std::uint64_t{1} << bit) + step);
  }
  for (std::size_t i = edges.size(); i-- > 0;) edges.push_back(0 - edges[i]);
  for (const std::uint64_t first : edges) {
    for (const std::uint64_t second : edges) {
      const auto a = static_cast<A>(first);
      const auto b = static_cast<B>(second);
      Result ours{}, theirs{};
      bool overflows = os::product_overflows(a, b, &theirs);
      require(os::portable::product_overflows(a, b, &ours) == overflows, "a product's overflow");
      require(overflows || ours == theirs, "a product");
      overflows = os::sum_overflows(a, b, &theirs);
      require(os::portable::sum_overflows(a, b, &ours) == overflows, "a sum's overflow");
      require(overflows || ours == theirs, "a sum");
    }
  }
}

ByteView view_of(const std::string& bytes) {
  return {reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()};
}

// Long enough for the stores that pass the cache by.
std::uint64_t digest_of_conversions(const std::string& noise) {
  const Element inputs[] = {{Scalar::kUint8, 1},
                            {Scalar::kInt16, 2, 2},
                            {Scalar::kUint16, 2},
                            {Scalar::kInt32, 4},
                            {Scalar::kUint64, 8, 8}};
  const Element outputs[] = {{Scalar::kFloat16, 2}, {Scalar::kFloat32, 4}, {Scalar::kFloat64, 8}};
  const std::vector<double> scales[] = {{1 / 255.0}, {0.3, 1e-7, -17.1}};
  std::uint64_t digest = 0;
  for (const Element input : inputs) {
    for (const Element output : outputs) {
      for (const auto& scale : scales) {
        const ConvertOperation convert(input, {output, scale, {-0.485}, {}, scale.size() > 1},
                                       {20'000, 3});
        std::string converted(convert.output_bytes(), 0);
        convert.run({view_of(noise).data, convert.input_bytes()}, 0,
                    reinterpret_cast<std::byte*>(converted.data()));
        digest = fold(digest, converted.data(), converted.size());
      }
    }
  }
  return digest;
}

}  // namespace

int main() {
  overflows_are_the_compilers<std::int64_t, std::int64_t, std::int64_t>();
  overflows_are_the_compilers<std::uint64_t, std::int64_t, std::uint64_t>();
  overflows_are_the_compilers<std::uint64_t, std::uint64_t, std::uint64_t>();
  overflows_are_the_compilers<std::int64_t, std::int32_t, std::uint64_t>();
  overflows_are_the_compilers<std::int64_t, std::uint64_t, std::int64_t>();
  require(crc32c(view_of("123456789")) == 0xe3069283, "the check value of CRC-32C");

  std::mt19937 random(9);
  std::string noise(480'003, 0);
  for (char& byte : noise) byte = static_cast<char>(random());
  print_digest("Convert", digest_of_conversions(noise));
  print_digest("CRC-32C", crc32c(view_of(noise)));
  print_digest("HighwayHash", HighwayHash({1, 2, 3, 4}).add(view_of(noise)).value());
}
