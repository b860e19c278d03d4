// Reads the Huffman-coded coefficients of a JPEG that has one scan (ITU T.81, annex F.2).
//
// That is most of the time of decoding, and blocks outside a crop must be read too. So this takes
// the place of libjpeg's reader: it takes two symbols with one look-up, and stores nothing for
// blocks that nobody needs. Coefficients are exact, and libjpeg still makes the pixels of them.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ops/image/jpeg_header.h"

namespace fastloader::image {

class HuffmanTable {
 public:
  static constexpr int kIndexBits = 11;

  struct Symbol {
    std::uint8_t code_bits, value;  // No bits means that no code begins so.
  };

  // One or two coefficients of a block. Where there is only one, the first is an idle zero.
  struct Pair {
    std::int16_t first;
    std::uint16_t second_mask;  // The second is in the last bits that the pair takes.
    std::uint8_t first_run;     // The zeros before the first, or kIsLong.
    std::uint8_t second_run;    // How much further on the second lies, or kEndsBlock.
    std::uint8_t bits;
    std::uint8_t unused;
  };
  static constexpr std::uint8_t kIsLong = 64, kEndsBlock = 64;

  // The definition has 16 counts and then the symbols. Returns whether they make a code.
  bool define(std::string_view definition, bool wants_pairs);
  // Both are given the next bits of the scan, highest first.
  Symbol symbol_at(std::uint64_t bits) const;
  const Pair& pair_at(std::uint64_t bits) const { return pairs_[bits >> (64 - kIndexBits)]; }

 private:
  Pair pair_for(std::uint64_t bits) const;

  std::string definition_;  // Most files have the same tables as the last.
  std::array<Symbol, 1 << kIndexBits> short_codes_;
  std::array<Pair, 1 << kIndexBits> pairs_;
  std::array<std::uint32_t, 17> ends_;     // By length, the first code that is too high for it.
  std::array<std::int32_t, 17> to_index_;  // By length, from a code to its place in definition_.
};

class JpegScan {
 public:
  using Block = std::int16_t*;  // It has 64 coefficients, which are zero at first.

  // Returns false for a file that libjpeg must read itself.
  bool open(read::ByteView file, const JpegHeader& header);
  // The coefficients of other columns will be left out.
  void keep_columns(Span pixels);
  // Reads the blocks of the next unit, or with null passes over them. Returns false at damage.
  bool read_unit(const Block* blocks);
  void release_if_large() { bytes_.release_if_large(); }

 private:
  static constexpr int kMostBlocks = 10;

  struct Member {
    const HuffmanTable *dc, *ac;
    int component;
  };

  bool remove_stuffing(std::string_view scan);
  template <bool kStores>
  bool read_blocks(const Block* blocks);

  HuffmanTable tables_[2][4];
  std::vector<Member> members_;  // One for each block of a unit.
  int unit_width_ = 0, units_in_row_ = 0, column_ = 0;
  Span kept_units_;
  std::uint32_t last_dc_[3] = {};

  read::Buffer bytes_;
  std::uint64_t position_bits_ = 0;
  // Restart markers divide a scan into stretches, which each begin at a whole byte.
  std::vector<std::size_t> stretch_ends_;
  std::size_t stretch_ = 0;
  int units_in_stretch_ = 0, units_left_ = 0;
};

}  // namespace fastloader::image
