// The image operations: both sets of kernels, damaged files, and draws in a batch that is shared.
#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <thread>

#include "ops/image/pillow/affine.h"
#include "ops/image/pillow/blend.h"
#include "ops/image/pillow/blur.h"
#include "ops/image/pillow/colours.h"
#include "ops/image/pillow/convolve.h"
#include "ops/image/pillow/floats.h"
#include "ops/image/pillow/pack.h"
#include "ops/image/pillow/point.h"
#include "pool/native_worker.h"
#include "read_test_kit.h"
#include "sources/image_source.h"
#include "sources/plain_sources.h"

#ifdef HAS_LIBJPEG
#define JPEG_INTERNALS
#include <jpeglib.h>
#endif

namespace {

using namespace fastloader;
using namespace fastloader::image;
using read::test::require, read::test::Rounds, read::test::scaled;
using Bytes = std::vector<std::uint8_t>;

constexpr std::int64_t kMostPixels = 1 << 18;

std::mt19937 dice(5);
int between(int least, int most) { return least + static_cast<int>(dice() % (most - least + 1)); }

Bytes noise(std::size_t size) {
  Bytes bytes(size);
  for (auto& byte : bytes) byte = dice() % 3 ? dice() % 2 * 255 : dice();
  return bytes;
}

const std::byte* data_of(const Bytes& bytes) {
  return reinterpret_cast<const std::byte*>(bytes.data());
}

LibraryTraits traits() {
  return {PassOrder(between(0, 2)), true, false, [](float power) { return std::exp(power); }};
}

Step random_step() {
  const Size size{between(1, 70), between(1, 70)};
  const auto filter = Filter(between(0, 6));
  const auto rounding = Rounding(between(0, 1));
  const auto library = Library(between(0, 2));
  switch (between(0, 4)) {
    case 0:
      return RandomResizedCrop{library,     size,     {0.001, 1.2}, {0.5, 2},
                               {-0.7, 0.7}, {filter}, rounding};
    case 1:
      return Resize{size, between(0, 1) * size.width, between(0, 1) * 80, filter, rounding};
    case 2:
      return CenterCrop{size};
    case 3:
      return RandomCrop{
          library,     size, {between(0, 9), 0, 3, between(0, 9)}, true, PadMode(between(0, 3)),
          {1, 2, 3, 4}};
    default:
      return RandomFlip{between(0, 1) == 1, 0.5};
  }
}

std::vector<Step> random_steps() {
  std::vector<Step> steps;
  for (int left = between(1, 4); left > 0; --left) steps.push_back(random_step());
  return steps;
}

Generators seeded(std::uint64_t seed) {
  return {Mersenne::seeded_as_torch(seed), Mersenne::seeded_as_python(seed)};
}

// Its input is exactly what it asks for, so that the sanitizer sees a read of any more.
Bytes rendered(const Kernels& kernels, const Moves& moves, const Bytes& whole, const Bytes& table) {
  Renderer renderer;
  moves.check(kMostPixels);
  const Window window = renderer.plan(moves);
  const int row_bytes = window.x.size() * kPixelBytes;
  Bytes needed(row_bytes * window.y.size());
  for (int y = 0; y < window.y.size(); ++y) {
    const auto at = ((window.y.begin + y) * moves.input.width + window.x.begin) * kPixelBytes;
    std::copy_n(&whole.at(at), row_bytes, &needed[y * row_bytes]);
  }
  const Pixels pixels =
      renderer.run({needed.data(), row_bytes, window.x.size(), window.y.size()}, kernels);
  require(Size{pixels.width, pixels.height} == moves.output, "the size that was drawn");
  Bytes planes(std::size_t(pixels.width) * pixels.height * 12);
  kernels.look_up_planes(pixels, data_of(table), reinterpret_cast<std::byte*>(planes.data()));
  return planes;
}

void both_sets_of_kernels_give_the_same_bits() {
  Bytes table(3 * 256 * 4);
  for (auto& byte : table) byte = dice();
  int compared = 0;
  std::uint64_t digest = 0;
  for (int round = 0; round < scaled(600); ++round) {
    const Size size{between(1, 130), between(1, 130)};
    const Bytes pixels = noise(size.width * size.height * kPixelBytes);
    Generators generators = seeded(round);
    try {
      const std::vector<Step> steps = random_steps();
      const Moves moves = draw_moves(steps, size, traits(), generators);
      const Bytes best = rendered(best_kernels(), moves, pixels, table);
      require(rendered(kPortableKernels, moves, pixels, table) == best, "the same bits");
      digest = read::test::fold(digest, best.data(), best.size());
      ++compared;
    } catch (const Unusual&) {
    }
  }
  require(compared > scaled(400), "most recipes can be rendered");
  read::test::print_digest("images", digest);
}

// Each row is a block of its own, so that the sanitizer sees any step beyond one.
struct Canvas {
  Canvas(Size size, int bands) {
    const int pixel_bytes = bands == 1 ? 1 : kPixelBytes;
    for (int y = 0; y < size.height; ++y) rows.push_back(noise(size.width * pixel_bytes));
    for (Bytes& row : rows) starts.push_back(row.data());
    raster = {starts.data(), int(size.width), int(size.height), pixel_bytes, bands};
  }

  std::vector<Bytes> rows;
  std::vector<std::uint8_t*> starts;
  Raster raster;
};

double around(double middle, double reach) {
  return middle + reach * (between(-1000, 1000) / 1000.0);
}

void both_builds_of_pillows_kernels_give_the_same_bits() {
  std::uint64_t digest = 0;
  for (int round = 0; round < scaled(120); ++round) {
    const Size size{between(1, 45), between(1, 20)}, other{between(1, 45), between(1, 20)};
    const int bands = std::array{1, 3, 3, 4}[round % 4];
    const Canvas first(size, bands), second(size, bands), grey(size, 1), rgb(size, 3);
    const Raster& input = first.raster;
    const auto compare = [&](Size output_size, int output_bands, const auto& kernel) {
      const Canvas wide(output_size, output_bands), portable(output_size, output_bands);
      try {
        os::run_widest([&] { kernel(wide.raster); });
      } catch (const Unusual&) {
        return;
      }
      os::avoids_avx2 = true;
      kernel(portable.raster);
      os::avoids_avx2 = false;
      require(wide.rows == portable.rows, "the same bits");
      for (const Bytes& row : wide.rows) digest = read::test::fold(digest, row.data(), row.size());
    };
    const double far = round % 9 == 0 ? 900 : 1;
    for (const int taps : {1, 2, 4}) {
      affine::Matrix matrix;
      for (double& each : matrix) each = between(0, 2) ? between(0, 1) : around(0, 2 * far);
      compare(other, bands, [&](const Raster& into) { affine::run(input, matrix, taps, 7, into); });
    }
    const auto share = float(around(0.5, 2 * far));
    const auto sigma = float(around(5, 6));
    const std::string table(bands == 1 ? 256 : 768, char(round));
    compare(size, bands,
            [&](const Raster& into) { blend::run(input, second.raster, share, into); });
    compare(size, bands, [&](const Raster& into) { blur::run(input, sigma, 1.3f, into); });
    compare(size, bands,
            [&](const Raster& into) { convolve::run(input, {1, share, 1, 2, 5}, 7, 1, into); });
    compare(size, bands, [&](const Raster& into) { point::look_up(input, table, into); });
    compare(size, 3, [&](const Raster& into) { colours::rgb_to_hsv(rgb.raster, into); });
    compare(size, 3, [&](const Raster& into) { colours::hsv_to_rgb(rgb.raster, into); });
    compare(size, 1, [&](const Raster& into) { colours::rgb_to_grey(rgb.raster, into); });
    compare(size, 3, [&](const Raster& into) { colours::grey_to_rgb(grey.raster, into); });
    compare({size.width * size.height * bands, 1}, 1,
            [&](const Raster& into) { pack::run(input, into.rows[0]); });
    Moves moves(size);
    moves.resize(other, Filter::kBicubic, Rounding::kPillow, PassOrder::kIfItShrinksMore);
    compare(other, bands, [&](const Raster& into) { store(render(moves, input), moves, into); });
    const auto counts = point::histogram(input);
    require(std::accumulate(counts.begin(), counts.end(), std::int64_t{0}) ==
                size.width * size.height * bands,
            "every value is counted");

    const std::size_t pixels = size.width * size.height;
    std::vector<float> values(pixels * bands), result(pixels * bands);
    floats::from_bytes(noise(values.size()).data(), values.size(), values.data());
    floats::normalise(values.data(), pixels, std::vector<float>(bands, 1),
                      std::vector<float>(bands, 2), round % 3, result.data());
    require(result.back() == (values.back() - 1) / 2, "the last value is normalised");
  }
  read::test::print_digest("kernels", digest);
}

void the_generator_is_mt19937() {
  Mersenne ours = Mersenne::seeded_as_torch(77);
  std::mt19937 standard(77);
  for (int i = 0; i < 2000; ++i) require(ours.next() == standard(), "the standard's words");
}

// Sleeps before it reads, so that helpers arrive even where no thread is ever preempted.
class Napping : public BatchSource {
 public:
  explicit Napping(std::shared_ptr<BatchSource> inner) : inner_(std::move(inner)) {}
  std::vector<std::size_t> field_bytes() const override { return inner_->field_bytes(); }
  void fill(const BatchRequest& request) override {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    inner_->fill(request);
  }

 private:
  std::shared_ptr<BatchSource> inner_;
};

// Whoever fills which slice of a first batch, it and the next are those of one worker alone.
void threads_that_share_a_batch_draw_in_order() {
  constexpr int kWorkers = 3, kImages = 40, kSide = 12, kOutput = 5;
  const Bytes pixels = noise(kImages * kSide * kSide * kPixelBytes);
  const Step crop = RandomResizedCrop{Library::kV1, {kOutput, kOutput}, {0.3, 1},         {0.5, 2},
                                      {-0.7, 0.7},  {Filter::kBicubic}, Rounding::kPillow};
  const auto recipe = std::make_shared<Recipe>(
      std::vector{crop},
      Finish{1, false, std::string(reinterpret_cast<const char*>(pixels.data()), 1024)}, traits(),
      nullptr, kMostPixels);
  const Bitmap form{{kSide, kSide}};
  read::ImageSource source(
      std::make_shared<Napping>(
          std::make_shared<read::MemoryRows>(data_of(pixels), kImages, form.size_bytes(), nullptr)),
      {false}, {{kImages, {read::ImageField{recipe, {kOutput, kOutput}, nullptr, form}}}}, 2);

  const auto ring = Ring::create();
  Dispatcher pool(kWorkers, ring);
  const auto first_batch = std::make_shared<SharedBatch>();
  std::deque<NativeWorker> workers;
  for (int worker = 0; worker < kWorkers; ++worker) {
    workers.emplace_back(Port(pool.exchange(), ring, worker, pool.open(worker)), first_batch)
        .set_source(&source);
  }
  const auto as_body = [](const auto* values, std::size_t count) {
    return std::string_view(reinterpret_cast<const char*>(values), count * sizeof *values);
  };
  const Rounds passes(scaled(200));
  for (std::uint64_t pass = 0; passes.has_more(pass, first_batch->helped() > 0); ++pass) {
    Generators generators = seeded(pass);
    std::string wanted[2];
    pool.set_cancelled(false);
    first_batch->expect(0, kWorkers);
    pool.send(0, Kind::kSeed, 0, as_body(&pass, 1));
    for (int position = 0; position < 2; ++position) {
      std::vector<std::int64_t> indices(between(1, 30));
      for (auto& index : indices) index = between(0, kImages);  // The last is out of range.
      for (const std::int64_t index : indices) {
        if (index == kImages) wanted[position] = "an error";
        if (index == kImages) break;
        std::byte image[kOutput * kOutput * kPixelBytes];
        recipe->render(recipe->draw(form.size, generators),
                       data_of(pixels) + index * form.size_bytes(), form, image);
        wanted[position] += as_body(image, sizeof image);
      }
      pool.send(0, Kind::kTask, position, as_body(indices.data(), indices.size()));
    }
    for (int worker = 0; worker < kWorkers; ++worker) {
      if (worker > 0) pool.send(worker, Kind::kHelp, 0, {});
      pool.send(worker, Kind::kEnd, 0, {});
    }
    const bool is_cancelled = pass % 7 == 0;
    pool.set_cancelled(is_cancelled);
    int done = 0, answers = 0;
    while (done < kWorkers) {
      pool.wait(-1);
      for (const Message& message : pool.receive()) {
        ++(message.header.kind == Kind::kDone ? done : answers);
        if (message.header.kind == Kind::kDone) continue;
        const std::string fields = message.body.substr(0, message.body.size() - sizeof(DrawnSoFar));
        const std::string got = message.header.kind == Kind::kError ? "an error" : fields;
        require(got == wanted[message.header.position], "the draws of one worker");
      }
    }
    require(answers == 2 || is_cancelled, "both batches");
  }
  require(first_batch->helped() > 0, "helpers took part");
  pool.close();
}

#ifdef HAS_LIBJPEG
#define SAME_PLACE(ours, field, theirs, their_field) \
  static_assert(offsetof(abi::ours, field) == offsetof(theirs, their_field))
SAME_PLACE(Decompressor, errors, jpeg_decompress_struct, err);
SAME_PLACE(Decompressor, client, jpeg_decompress_struct, client_data);
SAME_PLACE(Decompressor, source, jpeg_decompress_struct, src);
SAME_PLACE(Decompressor, width, jpeg_decompress_struct, image_width);
SAME_PLACE(Decompressor, height, jpeg_decompress_struct, image_height);
SAME_PLACE(Decompressor, output_colour_space, jpeg_decompress_struct, out_color_space);
SAME_PLACE(ErrorManager, on_error, jpeg_error_mgr, error_exit);
SAME_PLACE(ErrorManager, on_message, jpeg_error_mgr, emit_message);
SAME_PLACE(Source, left_bytes, jpeg_source_mgr, bytes_in_buffer);
SAME_PLACE(Source, refill, jpeg_source_mgr, fill_input_buffer);
SAME_PLACE(Source, skip, jpeg_source_mgr, skip_input_data);
SAME_PLACE(Source, resynchronise, jpeg_source_mgr, resync_to_restart);
static_assert(sizeof(abi::Source) == sizeof(jpeg_source_mgr));
static_assert(sizeof(abi::ErrorManager) >= sizeof(jpeg_error_mgr));
static_assert(sizeof(abi::Decompressor) >= sizeof(jpeg_decompress_struct));
static_assert(abi::kVersions[JPEG_LIB_VERSION >= 80].decompressor_bytes ==
              sizeof(jpeg_decompress_struct));
static_assert(abi::kRgbxColourSpace == JCS_EXT_RGBX && abi::kGreyColourSpace == JCS_GRAYSCALE);
SAME_PLACE(EntropyDecoder, decode_unit, jpeg_entropy_decoder, decode_mcu);
static_assert(sizeof(jpeg_decompress_struct) - abi::EntropyDecoder::kBytesFromEnd ==
              offsetof(jpeg_decompress_struct, entropy));

Bytes random_jpeg() {
  jpeg_compress_struct state;
  jpeg_error_mgr errors;
  state.err = jpeg_std_error(&errors);
  jpeg_create_compress(&state);
  unsigned char* buffer = nullptr;
  unsigned long size = 0;
  jpeg_mem_dest(&state, &buffer, &size);
  state.image_width = between(1, 90);
  state.image_height = between(1, 60);
  state.input_components = between(0, 3) ? 3 : 1;
  state.in_color_space = state.input_components == 3 ? JCS_RGB : JCS_GRAYSCALE;
  jpeg_set_defaults(&state);
  state.comp_info[0].h_samp_factor = 1 << between(0, 2);
  state.comp_info[0].v_samp_factor = between(1, 2);
  state.restart_interval = between(0, 1) * between(1, 5);
  state.optimize_coding = between(0, 1);
  jpeg_set_quality(&state, between(1, 100), TRUE);
  if (between(0, 4) == 0) jpeg_simple_progression(&state);
  jpeg_start_compress(&state, TRUE);
  const std::string resources(
      "Photoshop 3.0\0"
      "8BIM\4\4\0\0\0\0\0\1a\0",
      28);
  jpeg_write_marker(&state, JPEG_APP0 + 13, reinterpret_cast<const JOCTET*>(resources.data()), 28);
  while (state.next_scanline < state.image_height) {
    Bytes row = noise(state.image_width * 3);
    JSAMPROW rows = row.data();
    jpeg_write_scanlines(&state, &rows, 1);
  }
  jpeg_finish_compress(&state);
  jpeg_destroy_compress(&state);
  Bytes file(buffer, buffer + size);
  std::free(buffer);
  return file;
}

Bytes damaged(Bytes file) {
  for (int left = between(1, 3); left > 0; --left) {
    const std::size_t at = dice() % std::min<std::size_t>(file.size(), dice() % 2 ? 250 : 1 << 20);
    const int kind = between(0, 9);
    if (kind == 0) file.resize(at + 1);
    if (kind == 1) file.insert(file.begin() + at, {0xff, static_cast<std::uint8_t>(dice())});
    if (kind == 2 && file.size() > 1) file.erase(file.begin() + at);
    if (kind > 2) file[at] = kind == 3 ? 0xff : kind == 4 ? 0 : dice();
  }
  return {file.begin(), file.end()};  // With no room to spare.
}

void no_file_crashes() {
  const auto libjpeg = Libjpeg::find("");  // The one that this program links.
  require(libjpeg != nullptr, "libjpeg is found");
  int decoded = 0, refused = 0;
  for (int round = 0; round < scaled(150); ++round) {
    const Bytes sound = random_jpeg();
    const Recipe recipe(random_steps(), {3, round % 2 == 0, std::string(768 << round % 4, 'x')},
                        traits(), libjpeg, kMostPixels);
    Generators generators = seeded(round);
    for (int attempt = 0; attempt < 40; ++attempt) {
      const Bytes file = attempt ? damaged(sound) : sound;
      try {
        const JpegHeader header = recipe.read_header({data_of(file), file.size()});
        require(header.size.width * header.size.height <= kMostPixels, "within the limit");
        const Moves moves = recipe.draw(header.size, generators);
        recipe.check(moves);
        std::vector<std::byte> output(recipe.output_bytes(moves.output));
        recipe.finish(recipe.render(moves, {data_of(file), file.size()}, header), output.data());
        if (attempt % 8 == 0) {
          const Canvas whole(header.size, header.is_grey ? 1 : 3);
          libjpeg->decode_whole({data_of(file), file.size()}, header, whole.raster);
        }
        ++decoded;
      } catch (const Unusual&) {
        ++refused;
      }
    }
  }
  require(decoded > scaled(600) && refused > scaled(600), "files of both kinds");
}
#else
void no_file_crashes() { std::puts("skipped: damaged JPEGs need libjpeg-turbo's headers"); }
#endif

}  // namespace

int main() {
  the_generator_is_mt19937();
  both_sets_of_kernels_give_the_same_bits();
  both_builds_of_pillows_kernels_give_the_same_bits();
  threads_that_share_a_batch_draw_in_order();
  no_file_crashes();
}
