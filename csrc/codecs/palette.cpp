#include "codecs/palette.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "os/compiler.h"
#include "os/os.h"

namespace fastloader::read {
namespace {

constexpr std::size_t kPaletteValues = 256, kShortestRun = 512;

struct RunHeader {
  std::uint64_t length, values;
};

template <class Element>
Element element_at(const std::byte* elements, std::size_t at) {
  Element element;
  std::memcpy(&element, elements + at * sizeof element, sizeof element);
  return element;
}

std::size_t hash_of(std::uint64_t element) { return element * 0x9E3779B97F4A7C15ull >> 48; }

// Finds each value's place in a palette, which counts from 1.
template <class Element>
class Coder {
 public:
  // Codes elements until the palette overflows. Returns how many those were.
  std::size_t code_run(const std::byte* elements, std::size_t count, std::size_t step,
                       std::uint8_t* codes) {
    for (std::size_t place = 1; place <= size_; ++place) places_[hash_of(values_[place])] = 0;
    size_ = 0;
    // A value with no place then looks like the first, which has one.
    place_of(values_[0] = element_at<Element>(elements, 0));
    for (std::size_t at = 0; at < count;) {
      const std::size_t end = std::min(count, at + kAtOnce);
      if (end - at == kAtOnce &&
          code_known(elements + at * step * sizeof(Element), step, codes + at)) {
        at = end;
      }
      for (; at < end; ++at) {
        const std::size_t place = place_of(element_at<Element>(elements, at * step));
        if (place > kPaletteValues) return at;
        codes[at] = static_cast<std::uint8_t>(place - 1);
      }
    }
    return count;
  }

  const Element* palette() const { return values_.data() + 1; }
  std::size_t size() const { return size_; }

 private:
  static constexpr std::size_t kAtOnce = 32;

  // It has no branch. False if some value was not where its hash leads.
  bool code_known(const std::byte* elements, std::size_t step, std::uint8_t* codes) const {
    Element differences = 0;
    for (std::size_t at = 0; at < kAtOnce; ++at) {
      const auto element = element_at<Element>(elements, at * step);
      const std::size_t place = places_[hash_of(element)];
      differences |= values_[place] ^ element;
      codes[at] = static_cast<std::uint8_t>(place - 1);
    }
    return differences == 0;
  }

  std::size_t place_of(Element element) {
    std::uint16_t& known = places_[hash_of(element)];
    if (known && values_[known] == element) return known;
    const Element* const end = palette() + size_;
    const std::size_t place = (known ? std::find(palette(), end, element) : end) - values_.data();
    if (place > kPaletteValues) return place;
    values_[place] = element;
    size_ = std::max(size_, place);
    return known = static_cast<std::uint16_t>(place);
  }

  std::array<Element, kPaletteValues + 1> values_{};
  std::size_t size_ = 0;
  // By a hash, the place of the last value that had it, or 0.
  std::array<std::uint16_t, 1 << 16> places_{};
};

template <class Element>
bool code_lanes(ByteView elements, std::size_t lanes, Buffer& coded, std::size_t& coded_bytes) {
  constexpr std::size_t kLongestHead = sizeof(RunHeader) + kPaletteValues * sizeof(Element);
  const std::size_t count = elements.size / sizeof(Element) / lanes;
  const std::size_t most_bytes = elements.size / 4 * 3;
  std::byte* const start = coded.resize(most_bytes + count + kLongestHead);
  // On the heap, or GCC would look the thread's address up again for each element.
  auto& held = FASTLOADER_PER_THREAD(std::unique_ptr<Coder<Element>>);
  Coder<Element>& coder = *(held ? held : held = std::make_unique<Coder<Element>>());
  coded_bytes = 0;
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    for (std::size_t done = 0, length = 0; done < count; done += length) {
      std::byte* const codes = start + coded_bytes + sizeof(RunHeader);
      length = coder.code_run(elements.data + (done * lanes + lane) * sizeof(Element), count - done,
                              lanes, reinterpret_cast<std::uint8_t*>(codes));
      const std::size_t values = coder.size();
      const RunHeader header{length, values};
      std::memcpy(start + coded_bytes, &header, sizeof header);
      std::memcpy(codes + length, coder.palette(), values * sizeof(Element));
      coded_bytes += sizeof header + length + values * sizeof(Element);
      if (coded_bytes > most_bytes || length < std::min(kShortestRun, count - done)) return false;
    }
  }
  return true;
}

template <class Element>
void expand_run(const std::uint8_t* __restrict codes, std::size_t length, std::size_t step,
                const Element* __restrict palette, std::byte* __restrict into) {
  for (std::size_t at = 0; at < length; ++at) {
    std::memcpy(into + at * step * sizeof(Element), palette + codes[at], sizeof(Element));
  }
}

template <class Element>
void expand_lanes(ByteView coded, std::size_t lanes, std::byte* elements, std::size_t size_bytes) {
  const std::size_t count = size_bytes / sizeof(Element) / lanes;
  const std::byte *from = coded.data, *const end = coded.data + coded.size;
  std::array<Element, kPaletteValues> palette{};
  RunHeader header{};
  for (std::size_t lane = 0; lane < lanes; ++lane) {
    for (std::size_t done = 0; done < count; done += header.length) {
      const auto left_bytes = static_cast<std::size_t>(end - from);
      std::memcpy(&header, from, std::min(sizeof header, left_bytes));
      if (header.length == 0 || header.length > count - done || header.values > kPaletteValues ||
          sizeof header + header.length + header.values * sizeof(Element) > left_bytes) {
        throw std::invalid_argument("the runs are not of that many elements");
      }
      const auto* const codes = reinterpret_cast<const std::uint8_t*>(from + sizeof header);
      std::memcpy(palette.data(), codes + header.length, header.values * sizeof(Element));
      std::byte* const into = elements + (done * lanes + lane) * sizeof(Element);
      os::run_widest([&] {
        lanes == 1 ? expand_run(codes, header.length, 1, palette.data(), into)
                   : expand_run(codes, header.length, lanes, palette.data(), into);
      });
      from += sizeof header + header.length + header.values * sizeof(Element);
    }
  }
}

template <class Action>
auto with_element(PaletteForm form, std::size_t size_bytes, Action action) {
  if (form.lanes != 0 && form.element_bytes != 0 &&
      size_bytes % (form.element_bytes * form.lanes) == 0) {
    if (form.element_bytes == 2) return action(std::uint16_t{});
    if (form.element_bytes == 4) return action(std::uint32_t{});
    if (form.element_bytes == 8) return action(std::uint64_t{});
  }
  throw std::invalid_argument("the elements do not have that form");
}

}  // namespace

bool code_by_palette(ByteView elements, PaletteForm form, Buffer& coded, std::size_t& coded_bytes) {
  return with_element(form, elements.size, [&](auto element) {
    return code_lanes<decltype(element)>(elements, form.lanes, coded, coded_bytes);
  });
}

void expand_palette(ByteView coded, PaletteForm form, std::byte* elements, std::size_t size_bytes) {
  with_element(form, size_bytes, [&](auto element) {
    expand_lanes<decltype(element)>(coded, form.lanes, elements, size_bytes);
  });
}

}  // namespace fastloader::read
