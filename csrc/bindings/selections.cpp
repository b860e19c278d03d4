// Views and stacks of arrays, and the source that reads declared samples from them.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/read.h"
#include "sources/arrays/derived_maps.h"
#include "sources/arrays/selection_source.h"

namespace fastloader::bindings {
namespace {

using namespace read;
using namespace nb::literals;
// In Python, runs and episodes are the rows of such a table.
using Table = nb::ndarray<const std::int64_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;

template <class Row>
std::vector<Row> rows_of(const Table& table) {
  std::vector<Row> rows;
  for (const std::int64_t* row = table.data(); rows.size() < table.shape(0); row += 4) {
    rows.push_back({row[0], row[1], row[2], row[3]});
  }
  return rows;
}

Selection to_selection(const std::vector<Table>& tables) {
  Selection selection;
  for (const Table& table : tables) selection.push_back(rows_of<Run>(table));
  return selection;
}

auto to_table(Runs runs) {
  auto* held = new Runs(std::move(runs));
  const nb::capsule owner(held, [](void* at) noexcept { delete static_cast<Runs*>(at); });
  return nb::ndarray<nb::numpy, std::int64_t, nb::shape<-1, 4>>(held->data(), {held->size(), 4},
                                                                owner);
}

// A range, a list of positions, or a table of runs.
Runs to_runs(nb::handle picks) {
  if (PyRange_Check(picks.ptr())) {
    const auto count = static_cast<std::int64_t>(nb::len(picks));
    if (count == 0) return {};
    return {{0, count, nb::cast<std::int64_t>(picks.attr("start")),
             count > 1 ? nb::cast<std::int64_t>(picks.attr("step")) : 1}};
  }
  if (Indices list; nb::try_cast(picks, list, false)) return runs_of(list.data(), list.size());
  return rows_of<Run>(nb::cast<Table>(picks));
}

void bind_maps(nb::module_& module) {
  module.def("member_map", member_map, "whole"_a, "offset"_a, "element"_a, "inner_shape"_a,
             "conversion"_a.none());
  module.def("sparse_map", [](Layout layout, std::shared_ptr<ChunkMap> values,
                              std::shared_ptr<ChunkMap> columns, nb::handle starts) {
    const auto view = nb::cast<Indices>(starts, false);
    return sparse_map(std::move(layout),
                      {std::move(values), std::move(columns), view.data(), share(starts)},
                      view.size());
  });
}

void bind_tiles(nb::module_& module) {
  module.def("runs_of", [](nb::handle picks) { return to_table(to_runs(picks)); });
  module.def("compose_runs", [](const Table& outer, const Table& inner) {
    const Runs held = rows_of<Run>(inner);
    Runs composed;
    for (const Run& run : rows_of<Run>(outer)) compose(run, held, composed);
    return to_table(std::move(composed));
  });
  nb::class_<Tile>(module, "Tile")
      .def("__init__", [](Tile* tile, std::shared_ptr<JoinedArray> array, Integers fixed,
                          std::vector<int> axes, const std::vector<Table>& runs) {
        new (tile) Tile{std::move(array), std::move(fixed), std::move(axes), to_selection(runs)};
      });
  nb::class_<TiledArray>(module, "TiledArray")
      .def(nb::init<Integers, std::size_t, std::vector<Tile>, bool>(), "shape"_a, "element_bytes"_a,
           "tiles"_a, "overlap"_a)
      .def(
          "read",
          // Axes after those that `picks` has are read whole.
          [](const TiledArray& array, const nb::list& picks, nb::handle output,
             Counters& counters) {
            Selection selection;
            Integers extents;
            for (const std::int64_t length : array.shape()) {
              const std::size_t axis = selection.size();
              selection.push_back(axis < picks.size() ? to_runs(picks[axis])
                                                      : Runs{{0, length, 0, 1}});
              extents.push_back(end_of(selection.back()));
            }
            TiledArray::Request request(array, std::move(extents));
            const Bytes into(output, request.selection_bytes(), Bytes::kWritable);
            if (request.selection_bytes() == 0) return;
            const ReleasedGil release;
            request.add(selection);
            request.read(into.data(), counters, nullptr);
          },
          "picks"_a, "output"_a, "counters"_a);
}

void bind_source(nb::module_& module) {
  nb::class_<SamplePlaces>(module, "SamplePlaces")
      .def(
          "__init__",
          [](SamplePlaces* places, const Table& episodes, Integers counts, Integers strides,
             const std::vector<std::vector<Table>>& runs, const std::vector<bool>& is_cropped,
             Integers random_window) {
            std::vector<SamplePlaces::Field> fields;
            for (std::size_t i = 0; i < runs.size(); ++i) {
              fields.push_back({to_selection(runs[i]), is_cropped.at(i)});
            }
            new (places)
                SamplePlaces(rows_of<SamplePlaces::Episode>(episodes), std::move(counts),
                             std::move(strides), std::move(fields), std::move(random_window));
          },
          "episodes"_a, "counts"_a, "strides"_a, "runs"_a, "is_cropped"_a, "random_window"_a)
      .def("select", [](const SamplePlaces& places, std::size_t field, std::int64_t index,
                        std::uint64_t seed, std::int64_t position, std::size_t place) {
        Selection selection;
        places.select(field, index, draw_of_turn(request_for({index}, seed, position, place), 0),
                      selection);
        nb::list tables;
        for (Runs& runs : selection) tables.append(to_table(std::move(runs)));
        return tables;
      });
  using Field = SelectionSource::Field;
  nb::class_<Field>(module, "SelectionField")
      .def(nb::init<std::shared_ptr<TiledArray>, std::size_t, Chain>());
  announcing(nb::class_<SelectionSource, BatchSource>(module, "SelectionSource"))
      .def(nb::init<std::vector<Field>, std::shared_ptr<SamplePlaces>, std::shared_ptr<Counters>>())
      .def("read", [](SelectionSource& source, const Indices& indices, const nb::list& outputs,
                      std::uint64_t seed, std::int64_t position, std::size_t place) {
        fill_outputs(source, request_for(to_vector(indices), seed, position, place), outputs,
                     [&](auto& request) { source.fill(request); });
      });
}

}  // namespace

void bind_selections(nb::module_& module) {
  bind_maps(module);
  bind_tiles(module);
  bind_source(module);
}

}  // namespace fastloader::bindings
