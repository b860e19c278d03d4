#include "ops/image/steps.h"

#include <algorithm>
#include <cmath>

namespace fastloader::image {
namespace {

constexpr int kCropAttempts = 10;
constexpr float kExpError = 3e-7f;  // Over two units in the last place.

// Any more is refused later, so the exact number does not matter.
std::int64_t truncated(double length) { return static_cast<std::int64_t>(std::min(length, 1e12)); }

// As Python's round(), with halves to even.
std::int64_t rounded(double length) { return truncated(std::nearbyint(length)); }

Size size_of(double area, double ratio) {
  return {rounded(std::sqrt(area * ratio)), rounded(std::sqrt(area / ratio))};
}

class Drawer {
 public:
  Drawer(Moves& moves, const LibraryTraits& traits, Generators& generators)
      : moves_(moves), now_(moves.output), traits_(traits), generators_(generators) {}

  void operator()(const RandomResizedCrop& step) {
    crop_at_random(step);
    const auto choices = static_cast<std::int64_t>(step.filters.size());
    resize(step.size, step.filters.at(choices > 1 ? generators_.python_below(choices) : 0),
           step.rounding);
  }

  void operator()(const Resize& step) {
    if (step.shorter == 0) return resize(step.size, step.filter, step.rounding);
    const auto [least, most] = std::minmax(now_.width, now_.height);
    const auto scaled = [](double length, double by, double per) {
      return truncated(length * by / per);
    };
    std::int64_t shorter = step.shorter, longer = scaled(shorter, most, least);
    if (step.longest > 0 && longer > step.longest) {
      shorter = scaled(step.longest, shorter, longer);
      longer = step.longest;
    }
    resize(now_.width <= now_.height ? Size{shorter, longer} : Size{longer, shorter}, step.filter,
           step.rounding);
  }

  void operator()(const CenterCrop& step) {
    const std::int64_t across = std::max<std::int64_t>(step.size.width - now_.width, 0);
    const std::int64_t down = std::max<std::int64_t>(step.size.height - now_.height, 0);
    pad({across / 2, down / 2, (across + 1) / 2, (down + 1) / 2}, PadMode::kConstant, {});
    moves_.crop(rounded((now_.width - step.size.width) / 2.0),
                rounded((now_.height - step.size.height) / 2.0), step.size);
  }

  void operator()(const RandomCrop& step) {
    auto [left, top, right, bottom] = step.padding;
    const auto lacking = [&](std::int64_t length) {
      return step.pads_if_needed ? std::max<std::int64_t>(length, 0) : 0;
    };
    const std::int64_t across = lacking(step.size.width - now_.width - left - right);
    const std::int64_t down = lacking(step.size.height - now_.height - top - bottom);
    if (step.library == Library::kV1) {  // It pads twice, which shows in a mirrored padding.
      pad(step.padding, step.pad_mode, step.fill);
      left = top = right = bottom = 0;
    }
    pad({left + across, top + down, right + across, bottom + down}, step.pad_mode, step.fill);
    const Size room{now_.width - step.size.width, now_.height - step.size.height};
    if (room.width < 0 || room.height < 0) throw Unusual("an image is smaller than its crop");
    const bool draws_both = step.library == Library::kV1 && (room.width > 0 || room.height > 0);
    const auto place = [&](std::int64_t most) {
      return most > 0 || draws_both ? generators_.torch_below(most + 1) : 0;
    };
    const std::int64_t y = place(room.height);
    moves_.crop(place(room.width), y, step.size);
  }

  void operator()(const RandomFlip& step) {
    if (generators_.torch_unit() < step.probability) {
      moves_.add({Move::kFlip, step.is_vertical, 0, 0});
    }
  }

 private:
  float torch_uniform(Range range) {
    const auto low = static_cast<float>(range[0]), high = static_cast<float>(range[1]);
    const float unit = generators_.torch_unit(), width = high - low;
    const float value = traits_.uniform_is_fused ? std::fma(unit, width, low) : unit * width + low;
    return traits_.uniform_wraps && value == high ? low : value;
  }

  double python_uniform(Range range) {
    return range[0] + (range[1] - range[0]) * generators_.python_unit();
  }

  Size attempt(const RandomResizedCrop& step) {
    const double whole = static_cast<double>(now_.width) * static_cast<double>(now_.height);
    if (step.library == Library::kTimm) {
      const double area = whole * python_uniform(step.scale);
      return size_of(area, std::exp(python_uniform(step.log_ratio)));
    }
    const double area = whole * torch_uniform(step.scale);
    const float power = torch_uniform(step.log_ratio);
    const double ratio = std::exp(static_cast<double>(power));
    const Size size = size_of(area, ratio * (1.0 - kExpError));
    return size == size_of(area, ratio * (1.0 + kExpError)) ? size
                                                            : size_of(area, traits_.exp(power));
  }

  void crop_at_random(const RandomResizedCrop& step) {
    const bool is_timm = step.library == Library::kTimm;
    const auto place = [&](std::int64_t most) {
      return is_timm ? generators_.python_below(most + 1) : generators_.torch_below(most + 1);
    };
    for (int i = 0; i < kCropAttempts; ++i) {
      const Size size = attempt(step);
      const bool is_empty = size.width == 0 || size.height == 0;
      if (size.width > now_.width || size.height > now_.height || (is_empty && !is_timm)) continue;
      const std::int64_t y = place(now_.height - size.height);
      return moves_.crop(place(now_.width - size.width), y, size);
    }
    Size size = now_;
    const double ratio = static_cast<double>(size.width) / static_cast<double>(size.height);
    if (ratio < step.ratio[0]) size.height = rounded(size.width / step.ratio[0]);
    if (ratio > step.ratio[1]) size.width = rounded(size.height * step.ratio[1]);
    moves_.crop((now_.width - size.width) / 2, (now_.height - size.height) / 2, size);
  }

  void pad(std::array<std::int64_t, 4> by, PadMode mode, Colour fill) {
    moves_.add({Move::kPad, false, 0, by[0] + now_.width + by[2], by[0], mode, fill});
    moves_.add({Move::kPad, true, 0, by[1] + now_.height + by[3], by[1], mode, fill});
  }

  void resize(Size to, Filter filter, Rounding rounding) {
    const bool is_pillows = rounding == Rounding::kPillow;
    moves_.resize(to, filter, rounding, is_pillows ? traits_.vertical_first : PassOrder::kNever);
  }

  Moves& moves_;
  const Size& now_;
  const LibraryTraits& traits_;
  Generators& generators_;
};

}  // namespace

Moves draw_moves(const std::vector<Step>& steps, Size input, const LibraryTraits& traits,
                 Generators& generators) {
  constexpr std::int64_t kLongestDraw = 1 << 28;  // From there on torch.randint takes two words.
  Moves moves(input);
  moves.list.reserve(8);
  Drawer drawer(moves, traits, generators);
  bool is_fixed = true;
  for (const Step& step : steps) {
    const auto [least, most] = std::minmax(moves.output.width, moves.output.height);
    if (least < 1 || most >= kLongestDraw) throw Unusual("an image is empty or has no end");
    std::visit(drawer, step);
    is_fixed &= std::holds_alternative<Resize>(step) || std::holds_alternative<CenterCrop>(step);
    if (is_fixed && !moves.has(Move::kPad)) moves.fixed = moves.list.size();
  }
  return moves;
}

}  // namespace fastloader::image
