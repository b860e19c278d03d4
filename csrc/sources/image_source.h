// Decodes and transforms the images in another source's samples.
//
// It is the outermost source, also around joined datasets: a batch's samples must draw their random
// numbers in order. A group of them is read, draws in its turn, and then is decoded.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ops/image/recipe.h"
#include "pool/batch_source.h"
#include "sources/kept_pixels.h"

namespace fastloader::read {

// For the files that a recipe finds unusual. Both throw if the file is no image.
class OtherDecoder {
 public:
  virtual ~OtherDecoder() = default;
  virtual image::Size size_of(ByteView file) const = 0;
  // As pixels of 4 bytes. `cause` says why it is asked.
  virtual void decode(ByteView file, image::Size size, const char* cause, Buffer& into) const = 0;
};

struct ImageField {
  std::shared_ptr<const image::Recipe> recipe;
  image::Size output;
  // Either the field is a file's bytes, or it is pixels of this form.
  std::shared_ptr<const OtherDecoder> other_decoder;
  image::Bitmap stored;
  KeptPixels kept{};
};

class ImageSource final : public BatchSource {
 public:
  // The samples up to `end` that have the same recipes. A field with none is passed on.
  struct Part {
    std::int64_t end;
    std::vector<std::optional<ImageField>> fields;
  };

  // `is_varying`: which of the inner source's fields are VaryingValues.
  ImageSource(std::shared_ptr<BatchSource> inner, std::vector<bool> is_varying,
              std::vector<Part> parts, std::size_t group_samples);

  std::vector<std::size_t> field_bytes() const override { return output_bytes_; }
  std::size_t longest_slice() const override { return group_samples_; }
  std::string file_of(std::int64_t index) const override { return inner_->file_of(index); }
  void fill(const BatchRequest& request) override;
  void draw_until_failure(const BatchRequest& request) override;

 private:
  struct Image;
  class Scratch;

  std::vector<Image> read(const BatchRequest& request, std::size_t first, std::size_t end,
                          Scratch& scratch) const;
  void fill_groups(const BatchRequest& request);

  std::shared_ptr<BatchSource> inner_;
  std::vector<bool> is_varying_;
  std::vector<Part> parts_;
  std::size_t group_samples_;
  std::vector<std::size_t> inner_bytes_, output_bytes_;
};

}  // namespace fastloader::read
