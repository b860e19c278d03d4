#include "ops/image/jpeg_scan.h"

#include <algorithm>

#include "os/compiler.h"

namespace fastloader::image {
namespace {

// Reading may go so far past the end before it is noticed: ten blocks of the longest symbols.
constexpr std::size_t kOverrunBytes = 10 * 64 * 4 + 16;
constexpr int kCountsBytes = 16;

// Coefficients are stored along the diagonals of their block, in turn upwards and downwards.
constexpr std::array<std::uint8_t, 64> zigzag() {
  std::array<std::uint8_t, 64> places{};
  int next = 0;
  for (int diagonal = 0; diagonal < 15; ++diagonal) {
    for (int step = 0; step <= diagonal; ++step) {
      const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
      if (row < 8 && column < 8) places[next++] = static_cast<std::uint8_t>(row * 8 + column);
    }
  }
  return places;
}
constexpr auto kZigzag = zigzag();

// A value is stored in as many bits as it needs, and the lower half of those numbers is negative.
int signed_value(std::uint64_t bits, unsigned mask) {
  const int value = static_cast<int>(bits & mask);
  return value - (static_cast<int>(mask) & ((2 * value - static_cast<int>(mask)) >> 31));
}

unsigned mask_of(int bits) { return (1u << bits) - 1; }

// A symbol has the zeros before a coefficient, and then its size. These have neither.
bool ends_block(std::uint8_t symbol) { return symbol % 16 == 0 && symbol != 0xf0; }

class BitReader {
 public:
  BitReader(const std::byte* start, std::uint64_t position_bits)
      : start_(start), next_(start + position_bits / 8) {
    refill();
    drop(position_bits % 8);
  }

  // It leaves at least 56 bits, and takes no branch.
  void refill() {
    std::uint64_t word;
    std::memcpy(&word, next_, sizeof word);
    bits_ |= os::swap_bytes(word) >> count_;
    next_ += (63 - count_) / 8;
    count_ |= 56;
  }
  std::uint64_t peek() const { return bits_; }
  // Gives them as the lowest bits. It takes at least one.
  std::uint64_t take(unsigned count) {
    const std::uint64_t taken = bits_ >> (64 - count);
    drop(count);
    return taken;
  }
  std::uint64_t position_bits() const { return (next_ - start_) * 8 - count_; }

 private:
  void drop(unsigned count) {
    bits_ <<= count;
    count_ -= count;
  }

  const std::byte *start_, *next_;
  std::uint64_t bits_ = 0;
  unsigned count_ = 0;
};

template <bool kStores>
bool read_ac(BitReader& reader, const HuffmanTable& table, JpegScan::Block block) {
  unsigned place = 1;
  bool is_sound = true;
  // Returns whether the block goes on.
  const auto read_some = [&] {
    const HuffmanTable::Pair& pair = table.pair_at(reader.peek());
    if (place + pair.first_run < 63) {
      const std::uint64_t bits = reader.take(pair.bits);
      if (kStores) block[kZigzag[place + pair.first_run]] = pair.first;
      place += pair.second_run;
      if (place > 63) {
        is_sound = pair.second_run == HuffmanTable::kEndsBlock;
        return false;
      }
      if (kStores)
        block[kZigzag[place]] = static_cast<std::int16_t>(signed_value(bits, pair.second_mask));
      return ++place < 64;
    }
    // The code is long, or the block may end with the first of the pair.
    reader.refill();
    const auto [code_bits, symbol] = table.symbol_at(reader.peek());
    if (!ends_block(symbol)) place += symbol / 16;
    is_sound = code_bits > 0 && place < 64;
    if (!is_sound) return false;
    const std::uint64_t bits = reader.take(code_bits + symbol % 16);
    reader.refill();
    if (ends_block(symbol)) return false;
    if (kStores)
      block[kZigzag[place]] = static_cast<std::int16_t>(signed_value(bits, mask_of(symbol % 16)));
    return ++place < 64;
  };
  // A pair takes 26 bits at most, so two of them need one refill.
  do {
    reader.refill();
  } while (read_some() && read_some());
  return is_sound;
}

}  // namespace

bool HuffmanTable::define(std::string_view definition, bool wants_pairs) {
  if (definition.size() < kCountsBytes) return false;
  if (definition == definition_) return true;
  definition_.clear();
  short_codes_.fill({});
  std::uint32_t code = 0;
  std::size_t index = kCountsBytes;
  for (int length = 1; length <= 16; ++length, code *= 2) {
    const auto count = static_cast<std::uint8_t>(definition[length - 1]);
    if (code + count > 1u << length || index + count > definition.size()) return false;
    to_index_[length] = static_cast<std::int32_t>(index - code);
    for (int i = 0; i < count; ++i, ++code, ++index) {
      if (length > kIndexBits) continue;
      const Symbol symbol{static_cast<std::uint8_t>(length),
                          static_cast<std::uint8_t>(definition[index])};
      std::fill_n(&short_codes_[code << (kIndexBits - length)], 1 << (kIndexBits - length), symbol);
    }
    ends_[length] = code;
  }
  definition_ = definition;
  for (std::uint64_t at = 0; wants_pairs && at < pairs_.size(); ++at) pairs_[at] = pair_for(at);
  return true;
}

HuffmanTable::Symbol HuffmanTable::symbol_at(std::uint64_t bits) const {
  if (const Symbol symbol = short_codes_[bits >> (64 - kIndexBits)]; symbol.code_bits)
    return symbol;
  for (std::uint8_t length = kIndexBits + 1; length <= 16; ++length) {
    if (const auto code = static_cast<std::int32_t>(bits >> (64 - length));
        std::uint32_t(code) < ends_[length]) {
      return {length, static_cast<std::uint8_t>(definition_[code + to_index_[length]])};
    }
  }
  return {};
}

HuffmanTable::Pair HuffmanTable::pair_for(std::uint64_t index) const {
  Pair pair{};
  Symbol last = short_codes_[index];
  if (last.code_bits == 0) return {0, 0, kIsLong, 0, 0, 0};
  int run = 0;
  if (const int bits = last.code_bits + last.value % 16;
      bits < kIndexBits && !ends_block(last.value)) {
    const Symbol next = short_codes_[(index << bits) & mask_of(kIndexBits)];
    if (next.code_bits > 0 && bits + next.code_bits <= kIndexBits) {
      pair.first = static_cast<std::int16_t>(
          signed_value(index >> (kIndexBits - bits), mask_of(last.value % 16)));
      pair.first_run = last.value / 16;
      pair.bits = static_cast<std::uint8_t>(bits);
      run = pair.first_run + 1;
      last = next;
    }
  }
  pair.second_mask = static_cast<std::uint16_t>(mask_of(last.value % 16));
  pair.second_run =
      static_cast<std::uint8_t>(ends_block(last.value) ? kEndsBlock : run + last.value / 16);
  pair.bits += last.code_bits + last.value % 16;
  return pair;
}

bool JpegScan::open(read::ByteView file, const JpegHeader& header) {
  const std::string_view whole(reinterpret_cast<const char*>(file.data), file.size);
  const auto part = [&](const JpegHeader::Part& it) {
    return whole.substr(it.offset, it.size_bytes);
  };
  const std::string_view frame = part(header.frame), scan = part(header.scan);
  const std::size_t components = header.is_grey ? 1 : 3;
  if (header.has_several_scans || frame.size() < 6 + 3 * components ||
      scan.size() < 1 + 2 * components)
    return false;

  members_.clear();
  unit_width_ = 8;
  for (std::size_t i = 0; i < components; ++i) {
    const std::uint8_t sampling = header.is_grey ? 0x11 : frame[7 + 3 * i],
                       choice = scan[2 + 2 * i];
    const int dc = choice / 16, ac = choice % 16;
    // Where ids are repeated or out of order, libjpeg has its own rules.
    const char id = frame[6 + 3 * i];
    const bool is_repeated = i > 0 && (id == frame[6] || id == frame[3 + 3 * i]);
    if (id != scan[1 + 2 * i] || is_repeated || dc > 3 || ac > 3 ||
        !tables_[0][dc].define(part(header.huffman_tables[0][dc]), false) ||
        !tables_[1][ac].define(part(header.huffman_tables[1][ac]), true)) {
      return false;
    }
    members_.insert(members_.end(), (sampling / 16) * (sampling % 16),
                    {&tables_[0][dc], &tables_[1][ac], int(i)});
    unit_width_ = std::max(unit_width_, 8 * (sampling / 16));
  }
  units_in_row_ = static_cast<int>((header.size.width + unit_width_ - 1) / unit_width_);
  kept_units_ = {0, units_in_row_};
  column_ = 0;
  position_bits_ = stretch_ = 0;
  units_left_ = units_in_stretch_ = header.restart_interval;
  std::fill_n(last_dc_, 3, 0);
  return members_.size() <= kMostBlocks &&
         remove_stuffing(whole.substr(header.scan.offset + scan.size()));
}

// In a scan, a byte of 0xff is followed by zero, unless it begins a marker.
bool JpegScan::remove_stuffing(std::string_view scan) {
  constexpr std::uint8_t kFirstRestart = 0xd0, kEndOfImage = 0xd9;
  std::byte* const start = bytes_.resize(scan.size() + kOverrunBytes);
  std::size_t size = 0;
  stretch_ends_.clear();
  for (std::size_t at; (at = scan.find('\xff')) != scan.npos && at + 1 < scan.size();
       scan.remove_prefix(at + 2)) {
    const std::uint8_t marker = scan[at + 1];
    std::memcpy(start + size, scan.data(), at + 1);
    size += at + (marker == 0);
    if (marker == 0) continue;
    const bool is_next_restart = marker == kFirstRestart + stretch_ends_.size() % 8;
    stretch_ends_.push_back(size);
    if (is_next_restart) continue;
    std::memset(start + size, 0, kOverrunBytes);
    return marker == kEndOfImage;
  }
  return false;
}

void JpegScan::keep_columns(Span pixels) {
  kept_units_ = {pixels.begin / unit_width_, (pixels.end + unit_width_ - 1) / unit_width_};
}

template <bool kStores>
bool JpegScan::read_blocks(const Block* blocks) {
  BitReader reader(bytes_.data(), position_bits_);
  for (const Member& member : members_) {
    const Block block = kStores ? *blocks++ : nullptr;
    reader.refill();
    const auto [code_bits, size] = member.dc->symbol_at(reader.peek());
    if (code_bits == 0 || size > 15) return false;
    std::uint32_t& dc = last_dc_[member.component];
    dc += signed_value(reader.take(code_bits + size), mask_of(size));
    if (kStores) block[0] = static_cast<std::int16_t>(dc);
    if (!read_ac<kStores>(reader, *member.ac, block)) return false;
  }
  position_bits_ = reader.position_bits();
  return position_bits_ <= stretch_ends_[stretch_] * 8;
}

bool JpegScan::read_unit(const Block* blocks) {
  if (units_in_stretch_ > 0 && units_left_-- == 0) {
    position_bits_ = stretch_ends_[stretch_] * 8;
    if (++stretch_ == stretch_ends_.size()) return false;
    units_left_ = units_in_stretch_ - 1;
    std::fill_n(last_dc_, 3, 0);
  }
  const bool is_kept = blocks && column_ >= kept_units_.begin && column_ < kept_units_.end;
  if (++column_ == units_in_row_) column_ = 0;
  return os::run_widest(
      [&] { return is_kept ? read_blocks<true>(blocks) : read_blocks<false>(nullptr); });
}

}  // namespace fastloader::image
