#include "ops/image/moves.h"

#include <algorithm>
#include <cstring>

namespace fastloader::image {
namespace {

constexpr std::int64_t kLongestAxis = 1 << 24;  // Pillow passes lengths as floats.
constexpr float kLeastExtent = 1;
constexpr int kFill = -1;

void check_size(Size size, std::int64_t most_pixels) {
  if (size.width < 1 || size.height < 1) throw Unusual("a step gives an empty image");
  if (std::max(size.width, size.height) > kLongestAxis || size.width * size.height > most_pixels) {
    throw Unusual("a step gives more pixels than Pillow's limit");
  }
}

// Where a place in the padded axis gets its pixel.
int padded_from(const Move& pad, int output) {
  const int at = output - static_cast<int>(pad.offset), last = static_cast<int>(pad.from) - 1;
  if (at >= 0 && at <= last) return at;
  if (pad.pad_mode == PadMode::kConstant) return kFill;
  if (pad.pad_mode == PadMode::kEdge) return std::clamp(at, 0, last);
  const int repeats_edge = pad.pad_mode == PadMode::kSymmetric;
  return at < 0 ? -at - repeats_edge : 2 * last - at + repeats_edge;
}

Span padded_from(const Move& pad, Span outputs) {
  Span inputs{static_cast<int>(pad.from), 0};
  for (int output = outputs.begin; output < outputs.end; ++output) {
    if (const int at = padded_from(pad, output); at != kFill) {
      inputs = {std::min(inputs.begin, at), std::max(inputs.end, at + 1)};
    }
  }
  return inputs.size() > 0 ? inputs : Span{0, 1};
}

void pad_y(const Move& pad, const Pixels& input, Span inputs, Span outputs, std::uint8_t* into) {
  const std::size_t row_bytes = std::size_t(input.width) * kPixelBytes;
  for (int y = outputs.begin; y < outputs.end; ++y, into += row_bytes) {
    if (const int at = padded_from(pad, y); at != kFill) {
      std::memcpy(into, input.row(at - inputs.begin), row_bytes);
      continue;
    }
    for (std::size_t x = 0; x < row_bytes; x += kPixelBytes) {
      std::memcpy(into + x, pad.fill.data(), kPixelBytes);
    }
  }
}

void pad_x(const Move& pad, const Pixels& input, Span inputs, Span outputs, std::uint8_t* into) {
  const int offset = static_cast<int>(pad.offset);
  const int inner_end = std::min(outputs.end, offset + static_cast<int>(pad.from));
  for (int y = 0; y < input.height; ++y) {
    for (int x = outputs.begin; x < outputs.end;) {
      const int at = padded_from(pad, x);
      const int count = x >= offset && x < inner_end ? inner_end - x : 1;
      std::memcpy(into,
                  at == kFill ? pad.fill.data() : input.row(y) + (at - inputs.begin) * kPixelBytes,
                  count * kPixelBytes);
      into += count * kPixelBytes;
      x += count;
    }
  }
}

}  // namespace

void Moves::add(Move move) {
  std::int64_t& length = move.is_vertical ? output.height : output.width;
  move.from = length;
  if (move.kind == Move::kFlip) move.to = length;
  const bool is_zoom =
      move.kind == Move::kResample && (move.extent.begin != 0 || move.extent.end != length);
  if (move.kind == Move::kFlip || is_zoom || move.to != length) list.push_back(move);
  length = move.to;
}

void Moves::crop(std::int64_t x, std::int64_t y, Size size) {
  add({Move::kCrop, false, 0, size.width, x});
  add({Move::kCrop, true, 0, size.height, y});
}

void Moves::resize(Size to, Filter filter, Rounding rounding, PassOrder order,
                   std::optional<std::array<Extent, 2>> box) {
  if (!box) box = {{{0, float(output.width)}, {0, float(output.height)}}};
  const std::int64_t shrinks_by = output.height - to.height;
  const bool first = shrinks_by > 0 && order != PassOrder::kNever &&
                     (order == PassOrder::kIfVeryTall ? output.height > 100 * output.width
                                                      : shrinks_by > 2 * (output.width - to.width));
  for (const bool is_vertical : {first, !first}) {
    const std::int64_t length = is_vertical ? to.height : to.width;
    add({Move::kResample,
         is_vertical,
         0,
         length,
         0,
         {},
         {},
         filter,
         rounding,
         (*box)[is_vertical]});
  }
}

bool Moves::has(Move::Kind kind) const {
  return std::any_of(list.begin(), list.end(), [&](const Move& move) { return move.kind == kind; });
}

std::pair<Moves, Moves> Moves::split() const {
  Moves first(input);
  for (std::size_t at = 0; at < fixed; ++at) first.add(list[at]);
  Moves rest(first.output);
  for (std::size_t at = fixed; at < list.size(); ++at) rest.add(list[at]);
  return {std::move(first), std::move(rest)};
}

void Moves::check(std::int64_t most_pixels) const {
  Size size = input;
  most_pixels = std::max(most_pixels, size.width * size.height);  // Pillow has let it pass.
  check_size(size, most_pixels);
  for (const Move& move : list) {
    (move.is_vertical ? size.height : size.width) = move.to;
    check_size(size, most_pixels);
    const auto [begin, end] = move.extent;
    if ((move.kind == Move::kCrop && (move.offset < 0 || move.offset + move.to > move.from)) ||
        (move.kind == Move::kResample &&
         !(begin >= 0 && end - begin >= kLeastExtent && end <= move.from))) {
      throw Unusual("a box is not within its image");
    }
    const bool mirrors = move.pad_mode == PadMode::kReflect || move.pad_mode == PadMode::kSymmetric;
    if (mirrors && std::max(move.offset, move.to - move.from - move.offset) >= move.from) {
      throw Unusual("a mirrored padding is as wide as the image");
    }
  }
}

Window Renderer::plan(const Moves& moves) {
  moves_ = &moves;
  stages_.resize(std::max(stages_.size(), moves.list.size()));
  Window window{{0, static_cast<int>(moves.output.width)},
                {0, static_cast<int>(moves.output.height)}};
  for (std::size_t i = moves.list.size(); i-- > 0;) {
    const Move& move = moves.list[i];
    const int from = static_cast<int>(move.from), offset = static_cast<int>(move.offset);
    Span& span = move.is_vertical ? window.y : window.x;
    Stage& stage = stages_[i];
    stage.outputs = span;
    if (move.kind == Move::kCrop) span = {span.begin + offset, span.end + offset};
    if (move.kind == Move::kPad) span = padded_from(move, span);
    if (move.kind == Move::kFlip) span = {from - span.end, from - span.begin};
    if (move.kind == Move::kResample) {
      stage.weights.compute(from, move.extent, static_cast<int>(move.to), span, move.filter,
                            move.rounding);
      span = stage.weights.inputs;
    }
    stage.inputs = span;
  }
  return window;
}

Pixels Renderer::run(Pixels pixels, const Kernels& kernels) {
  std::size_t copies = 0;
  for (std::size_t i = 0; i < moves_->list.size(); ++i) {
    const Move& move = moves_->list[i];
    const Stage& stage = stages_[i];
    if (move.kind == Move::kCrop) continue;  // plan() has done it.
    if (move.kind == Move::kFlip && move.is_vertical) {
      pixels = {pixels.row(pixels.height - 1), -pixels.stride_bytes, pixels.width, pixels.height};
      continue;
    }
    const int width = move.is_vertical ? pixels.width : stage.outputs.size();
    const int height = move.is_vertical ? stage.outputs.size() : pixels.height;
    auto* const into = reinterpret_cast<std::uint8_t*>(
        buffers_[copies++ % 2].resize(std::size_t(width) * height * kPixelBytes));
    if (move.kind == Move::kFlip) {
      kernels.mirror(pixels, into);
    } else if (move.kind == Move::kPad) {
      (move.is_vertical ? pad_y : pad_x)(move, pixels, stage.inputs, stage.outputs, into);
    } else {
      (move.is_vertical ? kernels.resample_y : kernels.resample_x)(pixels, stage.weights, into);
    }
    pixels = {into, width * kPixelBytes, width, height};
  }
  return pixels;
}

}  // namespace fastloader::image
