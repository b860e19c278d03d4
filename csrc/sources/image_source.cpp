#include "sources/image_source.h"

#include <algorithm>
#include <utility>
#include "os/os.h"

namespace fastloader::read {

// One field of one sample, from when it is read until it is in the batch.
struct ImageSource::Image {
  const ImageField* field;
  ByteView bytes;
  std::byte* output;
  image::JpegHeader header{};
  std::string why_unusual{};
  std::optional<image::Moves> moves{};

  void measure() {
    header.size = field->stored.size;
    if (!field->other_decoder) return;
    try {
      header = field->recipe->read_header(bytes);
    } catch (const image::Unusual& unusual) {
      why_unusual = unusual.what();
      header.size = field->other_decoder->size_of(bytes);
    }
  }

  void draw(Generators& generators) { moves = field->recipe->draw(header.size, generators); }

  void render(Buffer& spare) {
    const image::Recipe& recipe = *field->recipe;
    if (!(moves->output == field->output)) throw image::Unusual("the images differ in size");
    if (!field->other_decoder) {
      return recipe.render(*moves, bytes.data, field->stored, output);
    }
    recipe.check(*moves);
    const auto from_file = [&](const image::Moves& wanted) {
      try {
        if (why_unusual.empty()) return recipe.render(wanted, bytes, header);
      } catch (const image::Unusual& unusual) {
        why_unusual = unusual.what();
      }
      decode_otherwise(spare);
      return image::render(wanted, spare.data(), {header.size});
    };
    recipe.finish(field->kept.render(*moves, bytes, header.is_grey, from_file), output);
    spare.release_if_large();
  }

  void decode_otherwise(Buffer& into) const {
    field->other_decoder->decode(bytes, header.size, why_unusual.c_str(), into);
  }
};

// One thread's room for a group's samples, as the inner source gives them.
class ImageSource::Scratch final : public Arena {
 public:
  std::byte* take(std::size_t size_bytes) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    return blocks_[used_++].resize(size_bytes);
  }
  std::byte* allocate(std::size_t size_bytes, std::byte* field) override {
    const VaryingValue value{used_, 0, size_bytes};
    std::memcpy(field, &value, sizeof value);
    return take(size_bytes);
  }
  ByteView bytes_of(const std::byte* field) const {
    VaryingValue value;
    std::memcpy(&value, field, sizeof value);
    return blocks_.at(value.block).view();
  }
  void clear() {
    std::size_t held_bytes = 0;
    for (const Buffer& block : blocks_) held_bytes += block.capacity();
    if (held_bytes > kKeptBufferBytes) blocks_.clear();
    used_ = 0;
  }

  Buffer pixels;

 private:
  std::vector<Buffer> blocks_;
  std::size_t used_ = 0;
};

ImageSource::ImageSource(std::shared_ptr<BatchSource> inner, std::vector<bool> is_varying,
                         std::vector<Part> parts, std::size_t group_samples)
    : inner_(std::move(inner)),
      is_varying_(std::move(is_varying)),
      parts_(std::move(parts)),
      group_samples_(std::max<std::size_t>(group_samples, 1)),
      inner_bytes_(inner_->field_bytes()) {
  for (const Part& part : parts_) {
    std::vector<std::size_t> sizes = inner_bytes_;
    bool fits = part.fields.size() == sizes.size() && is_varying_.size() == sizes.size();
    for (std::size_t i = 0; fits && i < sizes.size(); ++i) {
      const auto& field = part.fields[i];
      fits = field.has_value() == parts_[0].fields[i].has_value();
      if (!field) continue;
      const std::size_t stored_bytes = field->stored.size_bytes();
      fits &= field->other_decoder ? is_varying_[i] : !is_varying_[i] && sizes[i] == stored_bytes;
      sizes[i] = field->recipe->output_bytes(field->output);
    }
    if (output_bytes_.empty()) output_bytes_ = sizes;
    if (!fits || sizes != output_bytes_) throw std::invalid_argument("the fields differ");
  }
  if (parts_.empty()) throw std::invalid_argument("there are no images");
}

std::vector<ImageSource::Image> ImageSource::read(const BatchRequest& request, std::size_t first,
                                                  std::size_t end, Scratch& scratch) const {
  scratch.clear();
  BatchRequest group = request.slice(first, end, output_bytes_);
  const std::vector<std::byte*> outputs = group.outputs;
  group.arena = &scratch;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (is_varying_[i] || parts_[0].fields[i]) {
      group.outputs[i] = scratch.take((end - first) * inner_bytes_[i]);
    }
  }
  inner_->fill(group);
  std::vector<Image> images;
  if (is_set(request.cancelled)) return images;
  for (std::size_t sample = 0; sample < end - first; ++sample) {
    const std::int64_t index = group.indices[sample];
    check_index(index, parts_.back().end);
    const Part& part = *std::partition_point(parts_.begin(), parts_.end(),
                                             [&](const Part& each) { return each.end <= index; });
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const std::byte* const stored = group.outputs[i] + sample * inner_bytes_[i];
      std::byte* const output = outputs[i] + sample * output_bytes_[i];
      const ByteView bytes =
          is_varying_[i] ? scratch.bytes_of(stored) : ByteView{stored, inner_bytes_[i]};
      if (part.fields[i]) {
        images.push_back({&*part.fields[i], bytes, output});
      } else if (is_varying_[i]) {
        std::memcpy(request.arena->allocate(bytes.size, output), bytes.data, bytes.size);
      }
    }
  }
  return images;
}

void ImageSource::fill_groups(const BatchRequest& request) {
  auto& scratch = FASTLOADER_PER_THREAD(Scratch);
  WorkerDraws& draws = *request.draws;
  for (std::size_t first = 0; first < request.indices.size(); first += group_samples_) {
    const std::size_t end = std::min(first + group_samples_, request.indices.size());
    std::vector<Image> images = read(request, first, end, scratch);
    for (Image& image : images) image.measure();
    const auto place = static_cast<std::uint32_t>(request.place + first);
    if (is_set(request.cancelled) || !draws.await_turn(place)) return draws.abandon();
    for (Image& image : images) image.draw(draws.generators);
    draws.end_turn(place, static_cast<std::uint32_t>(end - first));
    for (Image& image : images) {
      if (is_set(request.cancelled)) return draws.abandon();
      image.render(scratch.pixels);
    }
  }
}

void ImageSource::fill(const BatchRequest& request) {
  try {
    fill_groups(request);
  } catch (...) {
    request.draws->abandon();
    throw;
  }
}

// In Python's order: a file is decoded whole before its transform draws anything.
void ImageSource::draw_until_failure(const BatchRequest& request) {
  Scratch scratch;
  for (std::size_t sample = 0; sample < request.indices.size(); ++sample) {
    if (is_set(request.cancelled)) return;
    for (Image& image : read(request, sample, sample + 1, scratch)) {
      image.measure();
      if (image.field->other_decoder) image.decode_otherwise(scratch.pixels);
      image.draw(request.draws->generators);
    }
  }
}

}  // namespace fastloader::read
