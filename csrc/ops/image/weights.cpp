// The order of the floating-point operations here is the libraries', since it decides roundings.
#include "ops/image/weights.h"

#include <algorithm>
#include <cmath>

namespace fastloader::image {
namespace {

constexpr int kMostBits = 22;

constexpr double kPi = 3.14159265358979323846;

double sinc(double x) { return x == 0 ? 1 : std::sin(x * kPi) / (x * kPi); }
double squared(double x) { return x * x; }

double box(double distance) { return distance > -0.5 && distance <= 0.5; }

double triangle(double distance) { return std::max(1 - std::abs(distance), 0.0); }

double hamming(double distance) {
  const double x = std::abs(distance);
  return x == 0 ? 1 : x < 1 ? sinc(x) * (0.54f + 0.46f * std::cos(x * kPi)) : 0;
}

// Keys's, with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

double lanczos(double x) { return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0; }

// These two are Costella's Magic Kernel Sharp, of those years.
double mks_2013(double distance) {
  const double x = std::abs(distance);
  if (x < 0.5) return 1.0625 - 1.75 * squared(x);
  return x < 1.5 ? (1 - x) * (1.75 - x) : x < 2.5 ? -0.125 * squared(x - 2.5) : 0;
}

double mks_2021(double distance) {
  const double x = std::abs(distance);
  if (x < 0.5) return 577 / 576.0 - 239 / 144.0 * squared(x);
  if (x < 1.5) return 35 / 36.0 * (x - 1) * (x - 239 / 140.0);
  if (x < 2.5) return 1 / 6.0 * (x - 2) * (65 / 24.0 - x);
  return x < 3.5 ? 1 / 36.0 * (x - 3) * (x - 3.75) : x < 4.5 ? -1 / 288.0 * squared(x - 4.5) : 0;
}

template <double (*kResponse)(double)>
void respond(std::vector<double>& distances) {
  for (double& each : distances) each = kResponse(each);
}

struct Shape {
  void (*respond)(std::vector<double>& distances);
  double reach;
};
// In the order of Filter.
constexpr Shape kShapes[] = {
    {respond<triangle>, 1}, {respond<cubic>, 2},      {respond<lanczos>, 3},   {respond<box>, 0.5},
    {respond<hamming>, 1},  {respond<mks_2013>, 2.5}, {respond<mks_2021>, 4.5}};

// A filter, stretched over as many inputs as one output stands for.
class Kernel {
 public:
  Kernel(int from, Extent extent, int to, Filter filter)
      : shape_(kShapes[static_cast<int>(filter)]),
        from_(from),
        begin_(extent.begin),
        scale_(static_cast<double>(extent.end - extent.begin) / to),
        shrink_(1 / std::max(scale_, 1.0)),
        reach_(shape_.reach * std::max(scale_, 1.0)) {}

  Span inputs(int output) const {
    return {std::max(static_cast<int>(centre(output) - reach_ + 0.5), 0),
            std::min(static_cast<int>(centre(output) + reach_ + 0.5), from_)};
  }

  // One for each of its inputs. They sum to 1.
  void weigh(int output, std::vector<double>& shares) const {
    const Span span = inputs(output);
    shares.resize(span.size());
    for (int i = 0; i < span.size(); ++i)
      shares[i] = (span.begin + i - centre(output) + 0.5) * shrink_;
    shape_.respond(shares);
    double sum = 0;
    for (const double share : shares) sum += share;
    if (sum == 0) return;
    for (double& share : shares) share /= sum;
  }

 private:
  double centre(int output) const { return begin_ + (output + 0.5) * scale_; }

  Shape shape_;
  int from_;
  double begin_, scale_, shrink_, reach_;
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

void Weights::compute(int from, Extent extent, int to, Span outputs, Filter filter,
                      Rounding rounding) {
  std::vector<double> shares;
  const Kernel kernel(from, extent, to, filter);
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
