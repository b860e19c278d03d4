// The order of the floating-point operations here is the libraries', since it decides roundings.
#include "ops/image/weights.h"

#include <algorithm>
#include <cmath>

namespace fastloader::image {
namespace {

constexpr int kMostBits = 22;

double response(Filter filter, double distance) {
  const double x = std::abs(distance);
  if (filter == Filter::kBilinear) return x < 1 ? 1 - x : 0;
  // Keys's cubic, with a = -0.5.
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

// A filter, stretched over as many inputs as one output stands for.
class Kernel {
 public:
  Kernel(int from, int to, Filter filter)
      : filter_(filter),
        from_(from),
        scale_(static_cast<double>(from) / to),
        shrink_(1 / std::max(scale_, 1.0)),
        reach_((filter == Filter::kBilinear ? 1 : 2) * std::max(scale_, 1.0)) {}

  Span inputs(int output) const {
    return {std::max(static_cast<int>(centre(output) - reach_ + 0.5), 0),
            std::min(static_cast<int>(centre(output) + reach_ + 0.5), from_)};
  }

  // One for each of its inputs. They sum to 1.
  void weigh(int output, std::vector<double>& shares) const {
    const Span span = inputs(output);
    shares.resize(span.size());
    double sum = 0;
    for (int i = 0; i < span.size(); ++i) {
      sum += shares[i] = response(filter_, (span.begin + i - centre(output) + 0.5) * shrink_);
    }
    if (sum == 0) return;
    for (double& share : shares) share /= sum;
  }

 private:
  double centre(int output) const { return (output + 0.5) * scale_; }

  Filter filter_;
  int from_;
  double scale_, shrink_, reach_;
};

// It depends on every output of the axis, also those that nobody needs.
int torch_precision(const Kernel& kernel, int to, std::vector<double>& shares) {
  double largest = 0;
  for (int output = 0; output < to; ++output) {
    kernel.weigh(output, shares);
    for (const double share : shares) largest = std::max(largest, share);
  }
  int bits = 0;
  while (bits < kMostBits && 0.5 + largest * (2 << bits) < 1 << 15) ++bits;
  return bits;
}

}  // namespace

void Weights::compute(int from, int to, Span outputs, Filter filter, Rounding rounding) {
  std::vector<double> shares;
  const Kernel kernel(from, to, filter);
  precision = rounding == Rounding::kPillow ? kMostBits : torch_precision(kernel, to, shares);
  inputs = {kernel.inputs(outputs.begin).begin, kernel.inputs(outputs.end - 1).end};
  taps = 0;
  for (int output = outputs.begin; output < outputs.end; ++output) {
    taps = std::max(taps, kernel.inputs(output).size());
  }
  taps = std::min(taps + taps % 2, inputs.size());
  firsts.resize(outputs.size());
  values.assign(firsts.size() * taps, 0);
  const double unit = 1 << precision;
  for (int i = 0; i < outputs.size(); ++i) {
    const int begin = kernel.inputs(outputs.begin + i).begin - inputs.begin;
    firsts[i] = std::min(begin, inputs.size() - taps);  // So that no tap is past the end.
    std::int32_t* value = &values[std::size_t(i) * taps + (begin - firsts[i])];
    kernel.weigh(outputs.begin + i, shares);
    for (const double share : shares) {
      *value++ = static_cast<std::int32_t>(share * unit + (share < 0 ? -0.5 : 0.5));
    }
  }
}

}  // namespace fastloader::image
