// Rows of Arrow arrays are padded as a plain loop pads them, and no offset leads outside a buffer.
#include <random>

#include "read_test_kit.h"
#include "sources/arrow_column.h"

namespace {

using namespace fastloader::tables;
using fastloader::read::test::require;
using fastloader::read::test::scaled;

// A list array whose buffers are exactly as large as they must be, so that ASan sees any overrun.
template <typename Offset>
struct Lists {
  std::vector<Offset> offsets{0};
  std::vector<std::int16_t> values;
  std::vector<std::uint8_t> validity;
  std::int64_t first_row = 0, first_value = 0;

  std::optional<ArrowColumn> open() {
    offsets.shrink_to_fit();
    values.shrink_to_fit();
    const void* item_buffers[] = {nullptr, values.data()};
    const void* list_buffers[] = {validity.data(), offsets.data()};
    ArrowSchema item_type{}, list_type{}, *item_types[] = {&item_type};
    item_type.format = "s";
    list_type.format = sizeof(Offset) == 4 ? "+l" : "+L";
    list_type.children = item_types;
    ArrowArray items{}, lists{}, *children[] = {&items};
    items.length = values.size() - first_value;
    items.offset = first_value;
    items.buffers = item_buffers;
    lists.length = offsets.size() - 1 - first_row;
    lists.offset = first_row;
    lists.null_count = validity.empty() ? 0 : -1;
    lists.buffers = list_buffers;
    lists.children = children;
    items.n_buffers = lists.n_buffers = 2;
    list_type.n_children = lists.n_children = 1;
    return ArrowColumn::open(list_type, lists);
  }
};

template <typename Offset>
void check_one_array(std::mt19937_64& dice, int& padded, int& refused) {
  Lists<Offset> lists;
  const std::int64_t count = 3 + dice() % 9, width = dice() % 8;
  lists.first_row = dice() % 3;
  lists.first_value = dice() % 3;
  for (int row = 0; row < count; ++row) lists.offsets.push_back(lists.offsets.back() + dice() % 6);
  lists.values.resize(lists.first_value + lists.offsets.back());
  for (auto& value : lists.values) value = static_cast<std::int16_t>(dice());
  const std::int64_t limit = lists.offsets.back();
  if (dice() % 3 == 0) lists.validity.assign((count + 7) / 8, static_cast<std::uint8_t>(dice()));
  if (dice() % 3 == 0) {
    const std::int64_t wrong[] = {-1, limit + 1, static_cast<std::int64_t>(dice()), 0};
    lists.offsets[dice() % (count + 1)] = static_cast<Offset>(wrong[dice() % 4]);
  }
  const auto column = lists.open();
  require(column.has_value(), "a list of numbers can be opened");

  Cells cells;
  const Padding padding{width, -100, dice() % 2 == 0};
  std::vector<std::int64_t> expected;
  bool fits = true;
  for (std::int64_t row = -1; row <= count - lists.first_row; ++row) {
    const std::int64_t at = lists.first_row + row;
    const bool is_sound = row >= 0 && at < count && lists.offsets[at] >= 0 &&
                          lists.offsets[at] <= lists.offsets[at + 1] &&
                          lists.offsets[at + 1] <= limit &&
                          (lists.validity.empty() || lists.validity[at / 8] >> at % 8 & 1);
    require(column->append_to(cells, row) == is_sound, "only sound rows are given");
    refused += !is_sound && row >= 0 && at < count;
    if (!is_sound) continue;
    const auto values = lists.values.begin() + lists.first_value;
    std::vector<std::int64_t> one(values + lists.offsets[at], values + lists.offsets[at + 1]);
    const std::int64_t gap = width - static_cast<std::int64_t>(one.size());
    fits = fits && gap >= 0;
    if (fits) one.insert(padding.is_left ? one.begin() : one.end(), gap, padding.value);
    expected.insert(expected.end(), one.begin(), one.end());
  }
  std::vector<std::int64_t> out(cells.rows.size() * width);
  require(cells.write(Number::kInt64, padding, out.data(), out.size() * 8) == fits,
          "only rows that fit are written");
  require(!fits || out == expected, "the rows are padded");
  padded += fits && !out.empty();
  if (out.empty()) return;
  std::vector<std::int64_t> small(out.size() - 1);
  require(!cells.write(Number::kInt64, padding, small.data(), small.size() * 8),
          "a batch that is too small is refused");
}

void check_conversions() {
  const double reals[] = {0.1, 1e300};
  const std::uint8_t bits[] = {0b0100'0000, 0b01};
  Cells cells{Number::kFloat64, {{reinterpret_cast<const std::uint8_t*>(reals), 0, 1}}, {}};
  float single[2];
  std::int64_t whole[3];
  require(cells.write(Number::kFloat32, {-1}, single, 4) && single[0] == 0.1f, "floats round");
  require(!cells.write(Number::kInt64, {-1}, whole, 8), "a float is not cut short");
  cells.rows[0].length = 2;
  require(!cells.write(Number::kFloat32, {-1}, single, 8), "a float does not overflow");
  cells = {Number::kBool, {{bits, 6, 3}}, {}};
  require(cells.write(Number::kInt64, {-1}, whole, 24) && whole[0] && !whole[1] && whole[2],
          "bits are read across bytes");
}

}  // namespace

int main() {
  std::mt19937_64 dice(0);
  int padded = 0, refused = 0;
  for (int round = 0; round < scaled(2000); ++round) {
    check_one_array<std::int32_t>(dice, padded, refused);
    check_one_array<std::int64_t>(dice, padded, refused);
  }
  require(padded > 100 && refused > 100, "both outcomes were met");
  check_conversions();
  std::puts("arrow_rows_test: passed");
}
