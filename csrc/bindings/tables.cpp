// The rows of Arrow tables and of Python lists, for shortcuts/hugging_face/. All holds the GIL.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <type_traits>

#include "bindings/bindings.h"
#include "sources/arrow_column.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;
using namespace tables;
using Int64s = nb::ndarray<const std::int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

struct HeldCells : Cells {
  std::shared_ptr<const void> memory;
};

struct RecordBatch {
  std::size_t number;
  nb::object owner;  // It keeps the buffers alive.
  std::vector<std::optional<ArrowColumn>> columns;
};

nb::object checked(PyObject* made) {
  if (!made) throw nb::python_error();
  return nb::steal(made);
}

template <typename T>
nb::object number_object(T value) {
  if constexpr (std::is_same_v<T, bool>) {
    return nb::bool_(value);
  } else if constexpr (std::is_floating_point_v<T>) {
    return checked(PyFloat_FromDouble(value));
  } else if constexpr (std::is_same_v<T, std::uint64_t>) {
    return checked(PyLong_FromUnsignedLongLong(value));
  } else {
    return checked(PyLong_FromLongLong(value));
  }
}

// Gives an item of that level as pyarrow's `as_py` does. The result is invalid if it is damaged.
template <typename T>
nb::object object_of(const ArrowColumn& column, std::size_t level, std::int64_t item) {
  if (level == column.depth()) {
    const Cell cell = column.cell({item, item + 1});
    return number_object(element_at<T>(cell.buffer, cell.first));
  }
  const auto items = column.inside(level, {item, item + 1});
  if (!items) return {};
  const Cell cell = column.cell(*items);
  const bool is_innermost = level + 1 == column.depth();
  if (is_innermost && column.is_text()) {
    const char* text = cell.length ? reinterpret_cast<const char*>(cell.buffer) + cell.first : "";
    PyObject* const decoded = PyUnicode_DecodeUTF8(text, cell.length, nullptr);
    if (!decoded) PyErr_Clear();
    return nb::steal(decoded);
  }
  nb::object list = checked(PyList_New(cell.length));
  for (std::int64_t at = 0; at < cell.length; ++at) {
    nb::object inner = is_innermost ? number_object(element_at<T>(cell.buffer, cell.first + at))
                                    : object_of<T>(column, level + 1, items->begin + at);
    if (!inner) return {};
    PyList_SET_ITEM(list.ptr(), at, inner.release().ptr());
  }
  return list;
}

struct ArrowRows {
  struct Row {
    std::shared_ptr<const RecordBatch> batch;
    std::int64_t number;
  };
  std::shared_ptr<std::vector<Row>> rows = std::make_shared<std::vector<Row>>();

  std::optional<HeldCells> cells(std::size_t column_number) const {
    HeldCells found;
    found.memory = rows;
    found.rows.reserve(rows->size());
    for (const Row& row : *rows) {
      const auto& column = row.batch->columns.at(column_number);
      if (!column || !column->append_to(found, row.number)) return std::nullopt;
    }
    return found;
  }

  std::optional<nb::list> objects(std::size_t column_number) const {
    nb::list found;
    for (const Row& row : *rows) {
      const auto& column = row.batch->columns.at(column_number);
      if (!column || !column->has_value(row.number)) return std::nullopt;
      const nb::object value = with_type(column->number(), [&](auto zero) {
        return object_of<decltype(zero)>(*column, 0, row.number);
      });
      if (!value) return std::nullopt;
      found.append(value);
    }
    return found;
  }
};

class ArrowTable {
 public:
  // `firsts` has each record batch's first row, and then the end.
  ArrowTable(Int64s firsts, nb::callable open, std::size_t most_open)
      : firsts_(std::move(firsts)),
        open_(std::move(open)),
        opened_(std::max<std::size_t>(1, std::min(firsts_.size(), most_open))) {}

  std::optional<ArrowRows> pick(const Int64s& numbers) {
    ArrowRows picked;
    picked.rows->reserve(numbers.size());
    const std::int64_t *const begin = firsts_.data(), *const end = begin + firsts_.size();
    for (std::size_t at = 0; at < numbers.size(); ++at) {
      const std::int64_t row = numbers.data()[at], *const next = std::upper_bound(begin, end, row);
      if (next == begin || next == end) return std::nullopt;
      picked.rows->push_back({record_batch(next - 1 - begin), row - next[-1]});
    }
    return picked;
  }

 private:
  template <typename T>
  static const T& content_of(nb::handle capsule, const char* name) {
    const void* content = PyCapsule_GetPointer(capsule.ptr(), name);
    if (!content) throw nb::python_error();
    return *static_cast<const T*>(content);
  }

  std::shared_ptr<const RecordBatch> record_batch(std::size_t number) {
    auto& place = opened_[number % opened_.size()];
    if (place && place->number == number) return place;
    const nb::object exported = open_(number);
    const auto& schema = content_of<ArrowSchema>(exported[1], "arrow_schema");
    const auto& array = content_of<ArrowArray>(exported[2], "arrow_array");
    RecordBatch batch{number, exported[0], {}};
    batch.columns.reserve(array.n_children);
    for (std::int64_t at = 0; at < array.n_children; ++at) {
      batch.columns.push_back(ArrowColumn::open(*schema.children[at], *array.children[at]));
    }
    return place = std::make_shared<RecordBatch>(std::move(batch));
  }

  Int64s firsts_;
  nb::callable open_;
  std::vector<std::shared_ptr<const RecordBatch>> opened_;
};

// Nothing here can run Python code, so no list changes meanwhile.
std::optional<HeldCells> cells_of(const nb::list& values) {
  HeldCells cells;
  const auto words = std::make_shared<std::vector<std::uint64_t>>();
  const auto add = [&](PyObject* value) {
    const bool is_float = PyFloat_CheckExact(value);
    if (words->empty() && is_float) cells.number = Number::kFloat64;
    std::uint64_t word;
    int overflow = 0;
    if (is_float && cells.number == Number::kFloat64) {
      const double real = PyFloat_AS_DOUBLE(value);
      std::memcpy(&word, &real, sizeof word);
    } else if (PyLong_CheckExact(value) && cells.number == Number::kInt64) {
      word = PyLong_AsLongLongAndOverflow(value, &overflow);
    } else {
      return false;
    }
    words->push_back(word);
    return !overflow;
  };
  const bool are_lists = values.size() && PyList_CheckExact(values[0].ptr());
  for (const nb::handle value : values) {
    if (are_lists && !PyList_CheckExact(value.ptr())) return std::nullopt;
    const std::int64_t length = are_lists ? PyList_GET_SIZE(value.ptr()) : 1;
    cells.rows.push_back({nullptr, static_cast<std::int64_t>(words->size()), length});
    for (std::int64_t at = 0; at < length; ++at) {
      if (!add(are_lists ? PyList_GET_ITEM(value.ptr(), at) : value.ptr())) return std::nullopt;
    }
  }
  cells.shape.emplace(are_lists ? 1 : 0, cells.longest());
  for (Cell& cell : cells.rows) {
    cell.buffer = reinterpret_cast<const std::uint8_t*>(words->data());
    if (cell.length != cells.rows[0].length) cells.shape.reset();
  }
  cells.memory = words;
  return cells;
}

}  // namespace

void bind_tables(nb::module_& module) {
  nb::class_<HeldCells>(module, "Cells", "One column of a batch's rows.")
      .def_prop_ro("number", [](const HeldCells& it) { return static_cast<char>(it.number); })
      .def_prop_ro("shape", [](const HeldCells& it) { return it.shape; })
      .def_prop_ro("longest", [](const HeldCells& it) { return it.longest(); })
      .def_prop_ro("lengths",
                   [](const HeldCells& it) {
                     std::vector<std::int64_t> lengths;
                     for (const Cell& cell : it.rows) lengths.push_back(cell.length);
                     return lengths;
                   })
      .def(
          "has_lengths_of",
          [](const HeldCells& it, const HeldCells& other) { return it.has_lengths_of(other); },
          "other"_a)
      .def("ones",
           [](HeldCells copy) {
             copy.number = Number::kOne;
             return copy;
           })
      .def(
          "write",
          [](const HeldCells& it, std::uintptr_t address, std::size_t size_bytes, char number,
             std::int64_t width, std::int64_t value, bool is_left) {
            return it.write(static_cast<Number>(number), {width, value, is_left},
                            reinterpret_cast<void*>(address), size_bytes);
          },
          "address"_a, "size_bytes"_a, "number"_a, "width"_a = -1, "value"_a = 0,
          "is_left"_a = false);
  module.def("cells_of", &cells_of, "values"_a,
             "Copies plain ints or plain floats, or lists of either. Gives None for all else.");
  nb::class_<ArrowRows>(module, "ArrowRows", "Each method gives None for a null or for damage.")
      .def("cells", &ArrowRows::cells, "column"_a)
      .def("objects", &ArrowRows::objects, "column"_a);
  nb::class_<ArrowTable>(module, "ArrowTable")
      .def(
          nb::init<Int64s, nb::callable, std::size_t>(), "firsts"_a, "open"_a, "most_open"_a,
          "`open(number)` gives a valid record batch, and its two capsules of Arrow's C interface.")
      .def("pick", &ArrowTable::pick, "rows"_a, "Gives None if a row is out of range.");
}

}  // namespace fastloader::bindings
