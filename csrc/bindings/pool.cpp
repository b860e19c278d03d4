#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "bindings/bindings.h"
#include "pool/exchange.h"
#include "pool/native_worker.h"
#include "pool/permutation.h"

namespace fastloader::bindings {
namespace {

using namespace nb::literals;

// How long a death can go unnoticed, and a signal that another thread took.
constexpr double kWatchIntervalS = 0.02;

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// Appends what has arrived to `inbox`, waiting for something up to the timeout. Returns the workers
// found dead. The list is the caller's so that a KeyboardInterrupt cannot lose a message.
std::vector<int> collect(Dispatcher& self, nb::list inbox, double timeout_s) {
  const double start_s = os::monotonic_s();
  for (;;) {
    // Deaths first: whatever a dead worker sent is then in the inbox when the caller hears of it.
    const auto dead = self.dead_workers_if_due(kWatchIntervalS / 2);
    auto messages = self.receive();
    for (Message& message : messages) inbox.append(nb::cast(std::move(message)));
    const double left_s = start_s + timeout_s - os::monotonic_s();
    if (!messages.empty() || !dead.empty() || left_s <= 0 || self.exchange()->shared().closed) {
      return dead;
    }
    {
      ReleasedGil unlocked;
      self.wait(std::min(left_s, kWatchIntervalS));
    }
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
}

// The pauses of Python's collector in this process. The GIL guards both.
double collected_s = 0, collection_began_s = 0;

// For gc.callbacks. One written in Python would swallow a Ctrl-C that arrived meanwhile.
void time_collection(nb::str phase, nb::handle /*info*/) {
  const double now_s = os::monotonic_s();
  if (PyUnicode_CompareWithASCIIString(phase.ptr(), "start") == 0) {
    collection_began_s = now_s;
  } else if (collection_began_s > 0) {
    collected_s += now_s - std::exchange(collection_began_s, 0);
  }
}

double clock_without_gc() { return os::monotonic_s() - collected_s; }

// Appends `dataset[index]`, or else `load(index)`, for each index, timing each. False if the port
// was cancelled. The list is the caller's so that its length tells which sample raised.
bool fetch_samples(nb::handle dataset, nb::handle indices, nb::list samples, Timing& timing,
                   Port* port, nb::handle load) {
  std::int64_t at = 0;
  double before_s = clock_without_gc();
  for (nb::handle index : indices) {
    if (port && port->cancelled()) return false;
    if (port) port->report_sample(at);
    const auto sample =
        load.is_none() ? nb::steal(PyObject_GetItem(dataset.ptr(), index.ptr())) : load(index);
    if (!sample.is_valid()) throw nb::python_error();
    samples.append(sample);
    const double after_s = clock_without_gc();
    if (after_s - before_s > timing.slowest_s) {
      timing.slowest_s = after_s - before_s;
      timing.slowest_at = at;
    }
    before_s = after_s;
    ++at;
  }
  if (port) port->report_sample(-1);
  return true;
}

std::optional<nb::bytearray> as_int64(nb::list numbers) {
  nb::bytearray packed;
  packed.resize(numbers.size() * sizeof(std::int64_t));
  auto* value = static_cast<std::int64_t*>(packed.data());
  for (nb::handle number : numbers) {
    int overflow = 0;
    if (!PyLong_CheckExact(number.ptr())) return std::nullopt;
    *value++ = PyLong_AsLongLongAndOverflow(number.ptr(), &overflow);
    if (overflow) return std::nullopt;
  }
  return packed;
}

void bind_messages(nb::module_& module) {
  nb::enum_<Kind>(module, "Kind")
      .value("BEGIN", Kind::kBegin)
      .value("REWIND", Kind::kRewind)
      .value("SEED", Kind::kSeed)
      .value("TASK", Kind::kTask)
      .value("HELP", Kind::kHelp)
      .value("PAUSE", Kind::kPause)
      .value("RESUME", Kind::kResume)
      .value("END", Kind::kEnd)
      .value("REST", Kind::kRest)
      .value("EXIT", Kind::kExit)
      .value("BATCH", Kind::kBatch)
      .value("ERROR", Kind::kError)
      .value("EXHAUSTED", Kind::kExhausted)
      .value("NOTE", Kind::kNote)
      .value("DONE", Kind::kDone);

  nb::class_<Timing>(module, "Timing")
      .def(nb::init<>())
      .def_rw("fetch_s", &Timing::fetch_s)
      .def_rw("collate_s", &Timing::collate_s)
      .def_rw("pack_s", &Timing::pack_s)
      .def_rw("gc_s", &Timing::gc_s)
      .def_rw("cpu_s", &Timing::cpu_s)
      .def_rw("library_cpu_s", &Timing::library_cpu_s)
      .def_rw("queued_s", &Timing::queued_s)
      .def_ro("files_ahead", &Timing::files_ahead)
      .def("take_fixed_work",
           [](Timing& self) { self.fixed = std::exchange(read::fixed_work(), {}); })
      .def_prop_ro("fixed_s", [](const Timing& self) { return self.fixed.seconds; })
      .def_prop_ro("fixed_bytes", [](const Timing& self) { return self.fixed.size_bytes; })
      .def_rw("batch_bytes", &Timing::batch_bytes)
      .def_ro("slowest_s", &Timing::slowest_s)
      .def_ro("slowest_at", &Timing::slowest_at);

  nb::class_<Message>(module, "Message")
      .def_prop_ro("kind", [](const Message& self) { return self.header.kind; })
      .def_prop_ro("position", [](const Message& self) { return self.header.position; })
      .def_prop_ro("timing", [](const Message& self) { return self.header.timing; })
      .def_ro("worker", &Message::worker)
      .def_prop_ro(
          "body", [](const Message& self) { return nb::bytes(self.body.data(), self.body.size()); })
      .def("take_slots", [](Message& self) { return std::exchange(self.slots, {}); });
}

void bind_ends(nb::module_& module) {
  nb::class_<Port>(module, "Port")
      .def(
          "__init__",
          [](Port* self, int exchange, int capacity, int ring, int worker, Owner owner) {
            new (self) Port(std::make_shared<Exchange>(os::duplicate(exchange), capacity),
                            Ring::attach(os::duplicate(ring)), worker, owner);
          },
          "exchange"_a, "capacity"_a, "ring"_a, "worker"_a, "owner"_a)
      .def("receive", &Port::receive, "timeout_s"_a, WithoutGil())
      .def("next_task",
           [](Port& self) {
             const std::string* body = self.next_task();
             return body ? std::optional(nb::bytes(body->data(), body->size())) : std::nullopt;
           })
      .def("await_turn", &Port::await_turn, "answered"_a, "timeout_s"_a, WithoutGil())
      .def("acquire", &Port::acquire, "size_bytes"_a, WithoutGil())
      .def(
          "send",
          [](Port& self, Kind kind, std::int64_t position, const nb::bytes& body,
             const std::vector<Lease*>& slots, const Timing& timing) {
            const auto bytes = view_of(body);
            ReleasedGil unlocked;
            self.send({kind, position, 0, timing}, bytes, slots);
          },
          "kind"_a, "position"_a, "body"_a, "slots"_a, "timing"_a)
      .def_prop_ro("cancelled", [](const Port& self) { return self.cancelled().load(); });

  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(
          "__init__",
          [](Dispatcher* self, int capacity, Ring& ring) {
            new (self) Dispatcher(capacity, ring.shared_from_this());
          },
          "capacity"_a, "ring"_a)
      .def_prop_ro("descriptor",
                   [](const Dispatcher& self) { return self.exchange()->descriptor(); })
      .def("open", &Dispatcher::open, "worker"_a)
      .def("watch", &Dispatcher::watch, "worker"_a, "pid"_a)
      .def("vacate", &Dispatcher::vacate, "worker"_a)
      .def("local_port",
           [](Dispatcher& self, int worker) {
             return Port(self.exchange(), self.ring(), worker, self.open(worker));
           })
      .def("send", [](Dispatcher& self, int worker, Kind kind, std::int64_t position,
                      const nb::bytes& body) { self.send(worker, kind, position, view_of(body)); })
      .def("collect", &collect, "inbox"_a, "timeout_s"_a)
      .def("dead_workers", &Dispatcher::dead_workers)
      .def("began", [](const Dispatcher& self,
                       int worker) { return self.exchange()->channel(worker).began.load(); })
      .def("sample_at",
           [](const Dispatcher& self, int worker) {
             return self.exchange()->channel(worker).sample_at.load();
           })
      .def("set_cancelled", &Dispatcher::set_cancelled, "value"_a)
      .def(
          "trim_ring_after",
          [](Dispatcher& self, double idle_s) {
            self.exchange()->shared().trim_after_idle_s = idle_s;
          },
          "idle_s"_a)
      .def("ask_to_rest", &Dispatcher::ask_to_rest)
      .def("close", &Dispatcher::close);

  nb::class_<SharedBatch>(module, "SharedBatch")
      .def_static("create", [] { return std::make_shared<SharedBatch>(); })
      .def("expect", &SharedBatch::expect, "position"_a, "threads"_a)
      .def_prop_ro("helped", &SharedBatch::helped);

  nb::class_<NativeWorker>(module, "NativeWorker")
      .def("__init__",
           [](NativeWorker* self, Dispatcher& pool, int worker, SharedBatch& first_batch) {
             new (self) NativeWorker(Port(pool.exchange(), pool.ring(), worker, pool.open(worker)),
                                     first_batch.shared_from_this());
           })
      .def("set_source", &NativeWorker::set_source, "source"_a.none())
      .def("join", &NativeWorker::join, WithoutGil());
}

}  // namespace

void bind_pool(nb::module_& module) {
  bind_ring(module);
  bind_messages(module);
  bind_ends(module);
  module.def("fetch_samples", &fetch_samples, "dataset"_a.none(), "indices"_a.none(), "samples"_a,
             "timing"_a, "port"_a.none(), "load"_a = nb::none());
  module.def("time_collection", &time_collection, "phase"_a, "info"_a);
  module.def("queued_s", &os::queued_s);
  module.def("collected_s", [] { return collected_s; });
  module.def("clock_without_gc", &clock_without_gc);
  nb::class_<Permutation>(module, "Permutation")
      .def(nb::init<std::uint32_t, std::uint64_t>(), "size"_a, "seed"_a)
      .def("take", &Permutation::take, "count"_a, "step"_a = 1);
  module.def("as_int64", &as_int64, "numbers"_a,
             "Their bytes, or None unless all are plain ints that fit.");
  module.def("exit_with", &exit_with, "pid"_a);
  module.def("process_alive", &os::process_alive, "pid"_a);
  module.def("yield_to_waker", &os::yield_to_waker);
  module.def("is_own_descriptor", &os::is_own_descriptor, "number"_a);

  nb::class_<os::Descriptor>(module, "Descriptor")
      .def("fileno", &os::Descriptor::number)
      .def("release", &os::Descriptor::release);
  module.def("make_pipe", &os::make_pipe);
  module.def("duplicate", &os::duplicate, "number"_a);
  module.def("growth_limit_bytes", &os::growth_limit_bytes);
  module.def(
      "empty_shared_memory",
      [](const char* label) { return os::shared_memory(label, 0, os::Extent::kGrowing); },
      "label"_a);
}

}  // namespace fastloader::bindings
