#include "bindings/tape.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <stdexcept>

namespace fastloader::bindings {
namespace {

// What the budget is charged. They are well above the cost of a check, to pay for recording too.
constexpr double kItemS = 8e-9, kNodeS = 400e-9, kCallS = 2e-6;
// In a longer container, a few items are looked at first to see whether the budget can pay for all.
constexpr std::size_t kUnsampledItems = 4096, kSamples = 16;
// A larger or deeper tuple is a node, so that one that is named often is looked at once.
constexpr Py_ssize_t kConstantTupleItems = 64;
constexpr int kConstantTupleDepth = 4;

bool is_scalar(PyObject* object) {
  const PyTypeObject* type = Py_TYPE(object);
  return type == &PyUnicode_Type || type == &PyLong_Type || type == &PyFloat_Type ||
         object == Py_None || type == &PyBool_Type || type == &PyBytes_Type;
}

// Unlike ==, it tells 1 from 1.0 and 0.0 from -0.0, and runs no Python code.
bool is_same_constant(PyObject* saved, PyObject* now, int depth = 0) {
  if (saved == now) return true;
  if (Py_TYPE(saved) != Py_TYPE(now)) return false;
  if (PyFloat_CheckExact(saved)) {
    const double values[] = {PyFloat_AS_DOUBLE(saved), PyFloat_AS_DOUBLE(now)};
    return std::memcmp(values, values + 1, sizeof(double)) == 0;
  }
  if (is_scalar(saved)) return PyObject_RichCompareBool(saved, now, Py_EQ) == 1;
  if (!PyTuple_CheckExact(saved) || PyTuple_GET_SIZE(saved) != PyTuple_GET_SIZE(now) ||
      depth > kConstantTupleDepth) {
    return false;
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(saved); ++i) {
    if (!is_same_constant(PyTuple_GET_ITEM(saved, i), PyTuple_GET_ITEM(now, i), depth + 1)) {
      return false;
    }
  }
  return true;
}

bool are_equal(PyObject* one, PyObject* other) {
  const int result = PyObject_RichCompareBool(one, other, Py_EQ);
  if (result < 0) throw nb::python_error();
  return result == 1;
}

std::uint64_t mix(std::uint64_t digest, std::uint64_t value) {
  digest = (digest ^ value) * 0x9E3779B97F4A7C15ull;
  return digest ^ digest >> 29;
}

std::uint64_t address_of(const void* object) { return reinterpret_cast<std::uintptr_t>(object); }

// A collection could run finalizers between two steps that count on no Python code running.
class CollectorPause {
 public:
  ~CollectorPause() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const bool was_enabled_ = PyGC_Disable();
};

}  // namespace

// Borrowed references, good until Python code next runs.
struct Tape::Items {
  PyObject* const* data = nullptr;
  std::size_t count = 0;
  std::vector<PyObject*> gathered;
  nb::object result;

  void use(PyObject* const* first, std::size_t size) {
    data = first;
    count = size;
  }

  void gather_dict(PyObject* dict, PyObject* skipped_keys) {
    const std::size_t size = PyDict_GET_SIZE(dict);
    gathered.resize(2 * size);
    std::size_t kept = 0;
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value);) {
      if (skipped_keys && PyUnicode_CheckExact(key) && PySet_Contains(skipped_keys, key)) continue;
      gathered[kept] = key;
      gathered[size + kept++] = value;
    }
    gathered.erase(gathered.begin() + kept, gathered.begin() + size);
    use(gathered.data(), 2 * kept);
  }

  void use_objects_of(PyObject* array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_FORMAT | PyBUF_ANY_CONTIGUOUS) != 0) {
      throw nb::python_error();
    }
    const bool has_objects = view.format && std::strcmp(view.format, "O") == 0;
    use(static_cast<PyObject* const*>(view.buf), view.len / sizeof(PyObject*));
    PyBuffer_Release(&view);
    if (!has_objects || std::find(data, data + count, nullptr) != data + count) {
      throw nb::type_error("expected an array of objects");
    }
  }
};

Tape::Tape(nb::object layout_of, nb::object bookkeeping, nb::object missing, double budget_s,
           double most_nodes)
    : layout_of_(std::move(layout_of)),
      bookkeeping_(std::move(bookkeeping)),
      missing_(std::move(missing)),
      budget_s_(budget_s),
      most_nodes_(most_nodes),
      nodes_{{Py_None, Py_TYPE(Py_None), nullptr, 0, 0}} {
  if (!PyAnySet_Check(bookkeeping_.ptr())) throw nb::type_error("bookkeeping must be a set");
}

Tape::~Tape() {
  for (std::size_t i = 0; i < items_.size(); ++i) {
    if (owners_ != 0 || targets_[i] == kConstant) Py_DECREF(items_[i]);
  }
}

template <class Action>
void Tape::for_each_named_node(Action action) {
  for (const Entry& entry : entries_) {
    for (std::size_t i = entry.first; entry.has_nodes && i < entry.first + entry.count; ++i) {
      if (targets_[i] != kConstant) action(items_[i], targets_[i]);
    }
  }
}

bool Tape::release() {
  if (owners_ == 0 || --owners_ != 0) return false;
  numbers_ = {};
  for_each_named_node([](PyObject* object, std::uint32_t) { Py_DECREF(object); });
  return true;
}

bool Tape::retake() {
  std::vector<nb::object> held;
  if (check(0, 0, 0, &held, true)) return false;
  if (owners_++ != 0) return true;
  numbers_.reserve(nodes_.size());
  for_each_named_node([&](PyObject* object, std::uint32_t node) {
    Py_INCREF(object);
    numbers_.emplace(object, node);
  });
  return true;
}

const TypeLayout& Tape::layout_for(PyTypeObject* type) {
  if (const auto found = layout_by_type_.find(type); found != layout_by_type_.end()) {
    return *found->second;
  }
  const nb::object& held = types_.emplace_back(nb::borrow(reinterpret_cast<PyObject*>(type)));
  return *(layout_by_type_[type] = &layouts_.emplace_back(nb::cast<TypeLayout>(layout_of_(held))));
}

bool Tape::is_constant(PyObject* object, int depth) {
  if (is_scalar(object) || object == missing_.ptr()) return true;
  if (!PyTuple_CheckExact(object)) return layout_for(Py_TYPE(object)).is_constant;
  if (depth == kConstantTupleDepth || PyTuple_GET_SIZE(object) > kConstantTupleItems) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i) {
    if (!is_constant(PyTuple_GET_ITEM(object, i), depth + 1)) return false;
  }
  return true;
}

void Tape::read(const Entry& entry, Items& into) const {
  const Node& node = nodes_[entry.node];
  PyObject* object = node.object;
  into.gathered.clear();
  const auto gather = [&](PyObject* item) {
    into.gathered.push_back(item ? item : missing_.ptr());
  };
  if (entry.calls_python()) {
    into.result = entry.read(nb::handle(object));
    object = into.result.ptr();
  }
  switch (entry.aspect) {
    case Aspect::kInstance:
      into.gathered.push_back(reinterpret_cast<PyObject*>(Py_TYPE(object)));
      if (node.layout->has_dict) {
        PyObject* members = PyObject_GenericGetDict(object, nullptr);
        if (!members) throw nb::python_error();
        into.gathered.push_back(members);
        Py_DECREF(members);  // The instance keeps it.
      }
      for (const Py_ssize_t offset : node.layout->slot_offsets) {
        gather(*reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset));
      }
      break;
    case Aspect::kCell:
      gather(PyCell_GET(object));
      break;
    case Aspect::kFunction: {
      if (!PyFunction_Check(object)) throw nb::type_error("expected a function");
      const auto* function = reinterpret_cast<PyFunctionObject*>(object);
      // Merely asking for a function's __dict__ makes an empty one.
      const bool has_members = function->func_dict && PyDict_GET_SIZE(function->func_dict) != 0;
      for (PyObject* part : {function->func_code, function->func_defaults,
                             function->func_kwdefaults, function->func_closure}) {
        gather(part);
      }
      gather(has_members ? function->func_dict : nullptr);
      break;
    }
    case Aspect::kName:
      gather(PyDict_GetItem(PyTuple_GET_ITEM(entry.read.ptr(), 0),
                            PyTuple_GET_ITEM(entry.read.ptr(), 1)));
      break;
    case Aspect::kItems:
      if (!PyList_Check(object) && !PyTuple_Check(object)) return into.use_objects_of(object);
      [[fallthrough]];
    case Aspect::kList:
    case Aspect::kTuple:
      return into.use(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object));
    case Aspect::kDict:
      return into.gather_dict(object, nullptr);
    case Aspect::kNamespace:
      if (PyType_Check(object)) object = reinterpret_cast<PyTypeObject*>(object)->tp_dict;
      if (!object || !PyDict_Check(object)) throw nb::type_error("expected a dict or a class");
      return into.gather_dict(object, bookkeeping_.ptr());
    case Aspect::kSet:
      PySet_Type.tp_traverse(
          object,
          [](PyObject* member, void* gathered) {
            static_cast<std::vector<PyObject*>*>(gathered)->push_back(member);
            return 0;
          },
          &into.gathered);
      // Where `pop` has got to decides which member it gives next.
      if (const Py_ssize_t finger = reinterpret_cast<PySetObject*>(object)->finger) {
        gather((into.result = nb::int_(finger)).ptr());
      }
      break;
    case Aspect::kSelf:
    case Aspect::kValue:
      into.gathered.push_back(object);
      break;
    case Aspect::kHeld:
      break;
  }
  into.use(into.gathered.data(), into.gathered.size());
}

bool Tape::spend(double seconds, std::uint32_t node) {
  if (cost_s_ + seconds > budget_s_) {
    mark(node);
    return false;
  }
  cost_s_ += seconds;
  return true;
}

// An object that has several holders counts for a share in each.
double Tape::nodes_in(PyObject* object, int depth) {
  if (is_constant(object, 0) || numbers_.contains(object)) return 0;
  const double holders = static_cast<double>(Py_REFCNT(object)) - 1;  // Without the caller.
  double nodes = layout_for(Py_TYPE(object)).has_dict ? 2 : 1;
  const bool is_dict = PyDict_CheckExact(object);
  if (depth > 0 && (is_dict || PyList_CheckExact(object) || PyTuple_CheckExact(object)) &&
      PyObject_Size(object) <= kConstantTupleItems) {
    const auto members = nb::steal(is_dict ? PyDict_Values(object) : PySequence_List(object));
    if (!members) throw nb::python_error();
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(members.ptr()); ++i) {
      nodes += nodes_in(PyList_GET_ITEM(members.ptr(), i), depth - 1);
    }
  }
  return nodes / std::max(1.0, holders);
}

// Recording writes to every item, so giving up halfway would copy the pages that forks share.
bool Tape::may_afford(const Items& items) {
  std::vector<nb::object> samples;
  for (std::size_t i = 0; i < kSamples; ++i) {
    samples.push_back(nb::borrow(items.data[(items.count - 1) * i / (kSamples - 1)]));
  }
  const double each = static_cast<double>(items.count) / kSamples;
  double nodes = 0;
  for (const nb::object& sample : samples) nodes += each * nodes_in(sample.ptr(), 3);
  return nodes <= most_nodes_ && cost_s_ + nodes * kNodeS <= budget_s_;
}

void Tape::record(Entry entry, nb::handle followed) {
  Items now;
  read(entry, now);
  if (entry.node != 0 && now.count > kUnsampledItems && !followed.is_valid()) {
    if (!may_afford(now)) return mark(entry.node);
    read(entry, now);  // Python code has run.
  }
  const double cost_s = entry.calls_python() * kCallS + kItemS * static_cast<double>(now.count);
  // Node 0 is never reached, so its mark would tell nobody that an entry is missing.
  if (entry.node != 0 && !spend(cost_s, entry.node)) return;
  entry.is_shallow = followed.is_valid();
  entry.first = items_.size();
  entry.count = now.count;
  // Owned before any is looked at, since a layout is made by Python code.
  targets_.resize(entry.first + now.count, kConstant);
  items_.insert(items_.end(), now.data, now.data + now.count);
  std::for_each(now.data, now.data + now.count, [](PyObject* item) { Py_INCREF(item); });
  const auto number = static_cast<std::uint32_t>(entries_.size());
  entry.earlier = std::exchange(nodes_[entry.node].last_entry, number);
  Entry& added = entries_.emplace_back(std::move(entry));
  if (added.aspect == Aspect::kValue || added.aspect == Aspect::kSelf) return;

  std::vector<PyObject*> wanted;
  if (added.is_shallow) {
    for (nb::handle each : followed) wanted.push_back(each.ptr());
    std::sort(wanted.begin(), wanted.end(), std::less<>());
  }
  for (std::uint32_t place = 0; place < added.count; ++place) {
    PyObject* item = items_[added.first + place];
    if (added.is_shallow &&
        !std::binary_search(wanted.begin(), wanted.end(), item, std::less<>())) {
      continue;
    }
    if (is_constant(item, 0)) continue;
    auto found = numbers_.find(item);
    if (found == numbers_.end()) {
      const TypeLayout& layout = layout_for(Py_TYPE(item));
      nodes_.push_back({item, Py_TYPE(item), &layout, number, place});
      found = numbers_.emplace(item, static_cast<std::uint32_t>(nodes_.size() - 1)).first;
    }
    targets_[added.first + place] = found->second;
    added.has_nodes = true;
  }
}

std::vector<std::uint32_t> Tape::advance() {
  if (owners_ == 0) throw std::logic_error("the tape has released its nodes");
  const CollectorPause pause;
  std::vector<std::uint32_t> for_python;
  while (next_node_ < nodes_.size()) {
    const auto node = static_cast<std::uint32_t>(next_node_++);
    const TypeLayout& layout = *nodes_[node].layout;
    if (!spend(kNodeS, node)) continue;
    if (layout.is_instance) record({node, Aspect::kInstance}, {});
    if (layout.content) record({node, *layout.content}, {});
    if (layout.is_visited) {
      record({node, Aspect::kHeld}, {});
      for_python.push_back(node);
    }
  }
  return for_python;
}

std::size_t Tape::add(std::uint32_t node, Aspect aspect, nb::object read, std::uint8_t flags,
                      nb::handle followed) {
  if (owners_ == 0 || aspect <= Aspect::kHeld || node >= next_node_ ||
      (node != 0 && !nodes_[node].layout->is_visited)) {
    throw std::logic_error("this entry could not be checked safely");
  }
  if (aspect == Aspect::kName && !(PyTuple_Check(read.ptr()) && nb::len(read) == 2 &&
                                   PyDict_Check(PyTuple_GET_ITEM(read.ptr(), 0)))) {
    throw nb::type_error("expected a dict and a key");
  }
  const std::size_t number = entries_.size();
  Entry entry{node, aspect, flags};
  if (!read.is_none()) entry.read = std::move(read);
  record(std::move(entry), followed.is_none() ? nb::handle() : followed);
  // A check that leaves the entry out would not prove its nodes alive.
  if (number < size() && flags & kSlow && entries_[number].has_nodes) {
    throw std::logic_error("a slow entry must name no node");
  }
  return number;
}

std::size_t Tape::renew(std::size_t number) {
  if (owners_ == 0) throw std::logic_error("the tape has released its nodes");
  const Entry old = entry(number);
  nb::list followed;
  for (std::size_t i = old.first; old.is_shallow && i < old.first + old.count; ++i) {
    if (targets_[i] != kConstant) followed.append(nb::handle(items_[i]));
  }
  const std::size_t renewed = size();
  record(old, old.is_shallow ? nb::handle(followed) : nb::handle());
  if (renewed < size()) entries_[number].flags |= kReplaced;
  return renewed;
}

std::vector<std::pair<std::uint32_t, bool>> Tape::reach(std::size_t start, bool is_strict) {
  std::vector<std::pair<std::uint32_t, bool>> marked;
  std::deque<std::uint32_t> queue;
  const auto cross = [&](const Entry& crossed, std::uint8_t level) {
    if (crossed.flags & kTrusted) level = 1;
    for (std::size_t i = 0; crossed.has_nodes && i < crossed.count; ++i) {
      const std::uint32_t target = targets_[crossed.first + i];
      if (target == kConstant || nodes_[target].reached >= level) continue;
      nodes_[target].reached = level;
      if (nodes_[target].is_marked) marked.emplace_back(target, level == 2);
      queue.push_back(target);
    }
  };
  for (cross(entry(start), 1 + is_strict); !queue.empty(); queue.pop_front()) {
    const Node& node = nodes_[queue.front()];
    for (auto at = node.last_entry; at != kNoEntry; at = entries_[at].earlier) {
      cross(entries_[at], node.reached);
    }
  }
  return marked;
}

std::uint64_t Tape::glance(std::size_t number) const {
  if (owners_ == 0) throw std::logic_error("the tape has released its nodes");
  if (entry(number).aspect == Aspect::kValue) return 0;  // Each reading makes a new object.
  Items now;
  read(entry(number), now);
  std::uint64_t digest = 0;
  for (std::size_t i = 0; i < now.count; ++i) digest = mix(digest, address_of(now.data[i]));
  return digest;
}

// By value where there is one, since the parent may have put a new object at an old one's address.
std::uint64_t Tape::digest_of(PyObject* item) {
  std::uint64_t digest = address_of(Py_TYPE(item));
  if (PyTuple_CheckExact(item) && is_constant(item, 0)) {
    for (nb::handle member : nb::handle(item)) digest = mix(digest, digest_of(member.ptr()));
    return digest;
  }
  // Some different numbers have one hash, such as -1 and -2.
  if (PyFloat_CheckExact(item) || PyLong_CheckExact(item)) {
    const double value = PyFloat_AsDouble(item);
    std::uint64_t bits;
    std::memcpy(&bits, &value, sizeof(bits));
    digest = mix(digest, bits);
    PyErr_Clear();
  }
  const Py_hash_t hash = is_constant(item, 0) ? PyObject_Hash(item) : -1;
  PyErr_Clear();
  return mix(digest, hash == -1 ? address_of(item) : static_cast<std::uint64_t>(hash));
}

std::vector<std::uint64_t> Tape::digests() {
  std::vector<std::uint64_t> all;
  for (const Entry& each : entries_) {
    std::uint64_t digest = mix(each.node, static_cast<std::uint64_t>(each.aspect));
    for (std::size_t i = each.first; i < each.first + each.count; ++i) {
      if (each.aspect == Aspect::kValue) {
        digest = mix(digest, digest_of(nb::repr(items_[i]).ptr()));
      } else {
        digest = mix(digest, targets_[i] == kConstant ? digest_of(items_[i]) : targets_[i]);
      }
    }
    all.push_back(digest);
  }
  return all;
}

bool Tape::matches(const Entry& entry, const Items& now) const {
  if (now.count != entry.count) return false;
  if (entry.count == 0) return true;
  PyObject* const* saved = &items_[entry.first];
  if (entry.aspect == Aspect::kValue) return are_equal(saved[0], now.data[0]);
  if (std::memcmp(saved, now.data, entry.count * sizeof(PyObject*)) == 0) return true;
  for (std::size_t i = 0; i < entry.count; ++i) {
    if (saved[i] == now.data[i]) continue;
    if (targets_[entry.first + i] != kConstant || !is_same_constant(saved[i], now.data[i])) {
      return false;
    }
  }
  return true;
}

std::optional<std::size_t> Tape::next_change(std::size_t start, std::uint8_t skipped_flags,
                                             std::uint8_t required_flags) {
  const bool is_whole = start == 0 && !required_flags && !(skipped_flags & ~kSlow);
  if (owners_ == 0 && !is_whole) {
    throw std::logic_error("only a whole check proves that released nodes are alive");
  }
  // Also while they are owned, since another thread may release them meanwhile.
  std::vector<nb::object> held;
  return check(start, skipped_flags, required_flags, is_whole ? &held : nullptr, false);
}

std::optional<std::size_t> Tape::check(std::size_t start, std::uint8_t skipped_flags,
                                       std::uint8_t required_flags, std::vector<nb::object>* held,
                                       bool holds_all) {
  const CollectorPause pause;
  Items now;
  for (std::size_t number = start; number < entries_.size(); ++number) {
    const Entry& entry = entries_[number];
    if (entry.flags & (skipped_flags | kReplaced)) continue;
    if ((entry.flags & required_flags) != required_flags) continue;
    const Node& node = nodes_[entry.node];
    if (Py_TYPE(node.object) != node.type) return number;
    try {
      read(entry, now);
      if (!matches(entry, now)) return number;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return number;
    } catch (const nb::builtin_exception&) {
      return number;
    }
    if (!held) continue;
    if (entry.aspect == Aspect::kHeld) held->push_back(nb::borrow(node.object));
    const bool holds_items = entry.has_nodes && (holds_all || entry.aspect > Aspect::kHeld);
    for (std::size_t i = 0; holds_items && i < entry.count; ++i) {
      if (targets_[entry.first + i] != kConstant) held->push_back(nb::borrow(now.data[i]));
    }
    now.result.reset();
  }
  return std::nullopt;
}

std::optional<std::size_t> Tape::first_difference(const Tape& other) const {
  for (std::size_t number = 0; number < std::min(size(), other.size()); ++number) {
    const Entry &mine = entries_[number], &theirs = other.entries_[number];
    if (mine.node != theirs.node || mine.aspect != theirs.aspect || mine.count != theirs.count ||
        nodes_[mine.node].type != other.nodes_[mine.node].type) {
      return number;
    }
    for (std::size_t i = mine.first; i < mine.first + mine.count; ++i) {
      if (targets_[i] != other.targets_[i]) return number;
      if (targets_[i] != kConstant) continue;
      const bool is_same = mine.aspect == Aspect::kValue
                               ? are_equal(items_[i], other.items_[i])
                               : is_same_constant(items_[i], other.items_[i]);
      if (!is_same) return number;
    }
  }
  if (size() == other.size()) return std::nullopt;
  return std::min(size(), other.size());
}

nb::list Tape::items(std::size_t number, bool with_nodes) const {
  if (with_nodes && owners_ == 0) throw std::logic_error("the tape has released its nodes");
  const Entry& listed = entry(number);
  nb::list result;
  for (std::size_t i = listed.first; i < listed.first + listed.count; ++i) {
    if (with_nodes || targets_[i] == kConstant) {
      result.append(nb::handle(items_[i]));
    } else {
      nb::list stand_in;
      stand_in.append(targets_[i]);
      result.append(stand_in);
    }
  }
  return result;
}

nb::object Tape::item_constant(std::size_t number, std::size_t place) const {
  const std::size_t at = entry(number).first + place;
  return targets_.at(at) == kConstant ? nb::borrow(items_[at]) : missing_;
}

nb::object Tape::object(std::uint32_t node) const {
  if (owners_ == 0) throw std::logic_error("the tape has released its nodes");
  return nb::borrow(nodes_.at(node).object);
}

std::pair<std::size_t, std::size_t> Tape::source(std::uint32_t node) const {
  return {nodes_.at(node).entry, nodes_[node].place};
}

}  // namespace fastloader::bindings
