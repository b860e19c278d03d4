// A record of a graph of Python objects, which tells at the speed of memory whether it has changed.
//
// A node is an object that can change. An entry lists what one aspect of a node refers to: other
// nodes, and constants (strings, numbers, tuples of them). Checking compares pointers, and looks at
// a constant's value only where they differ. So it touches few pages and no reference count.
//
// The tape always owns its constants. It owns its nodes only until release(), so that it keeps
// alive no file or array that the user has let go of. It can still be checked after that, because
// entries are in order of discovery: an entry that matches proves that the nodes it names are
// alive. Python code may free them again, so any node that must outlast a call into Python is held
// first. A new object at the address of an old one does no harm, as its content is checked too.
// By the same proof, retake() can own them again.
//
// Everything here needs the GIL. reuse/snapshot.py is the only user.
#pragma once

#include <tsl/robin_map.h>

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "bindings/bindings.h"

namespace fastloader::bindings {

enum class Aspect : std::uint8_t {
  // Read here.
  kInstance,  // Its class, its __dict__ and its slots.
  kList,
  kTuple,
  kDict,  // Keys, then values.
  kSet,
  kCell,
  kHeld,  // Nothing: the node is held for the entries below, which come later.
  // Added by Python, and read here.
  kSelf,      // The node itself, which the tape then owns for good.
  kFunction,  // Its code, defaults, keyword defaults, attributes and closure.
  kName,      // One key of a dict that is no node.
  // Read from what a Python function returns for the node, or else from the node.
  kItems,      // A list, a tuple or a contiguous array of objects.
  kNamespace,  // A dict or a class. Like kDict, without Python's own bookkeeping.
  kValue,      // Anything that has ==.
};

// How to treat the instances of one type.
struct TypeLayout {
  bool is_constant = false;
  bool is_instance = false;
  bool has_dict = false;
  bool is_visited = false;  // By Python, which may add entries.
  std::optional<Aspect> content;
  std::vector<Py_ssize_t> slot_offsets;
};

class Tape {
 public:
  static constexpr std::uint32_t kConstant = UINT32_MAX, kNoEntry = UINT32_MAX;

  // A check may leave out the first three. Beyond a trusted entry, reach() is no longer strict.
  enum Flag : std::uint8_t { kParentOnly = 1, kSlow = 2, kReplaced = 4, kTrusted = 8 };

  struct Entry {
    std::uint32_t node;
    Aspect aspect;
    std::uint8_t flags = 0;
    bool has_nodes = false;
    bool is_shallow = false;           // Only some of its items are followed.
    std::size_t first = 0, count = 0;  // In items_.
    nb::object read = {};              // For kName, the dict and the key.
    std::uint32_t earlier = kNoEntry;  // Of the same node.

    bool calls_python() const { return read.is_valid() && aspect != Aspect::kName; }
  };

  // `layout_of(type)` returns a TypeLayout. `missing` stands for an unset slot. Node 0 is None, on
  // which the roots hang. A long container that seems to hold over `most_nodes` is left out.
  Tape(nb::object layout_of, nb::object bookkeeping, nb::object missing, double budget_s,
       double most_nodes);
  Tape(const Tape&) = delete;
  ~Tape();

  // Records all that can be reached without Python, and returns the nodes that need it. A container
  // that the budget cannot pay for is left out, and marked.
  std::vector<std::uint32_t> advance();
  // Adds an entry for a visitor. Only the objects in `followed` become nodes, if it is given.
  std::size_t add(std::uint32_t node, Aspect aspect, nb::object read, std::uint8_t flags,
                  nb::handle followed);
  // Returns whether the budget allows it. Otherwise nothing is spent.
  bool spend(double seconds, std::uint32_t node);
  void allow(double seconds) { budget_s_ = cost_s_ + seconds; }
  // Records an entry again, as it is now. Returns the number of the entry that replaces it.
  std::size_t renew(std::size_t entry);
  // Returns whether that was the last owner.
  bool release();
  // Adds an owner, if a whole check finds no change.
  bool retake();

  void mark(std::uint32_t node) { nodes_.at(node).is_marked = true; }
  // The marked nodes that the entry leads to, each with whether the way to it was strict. A node
  // that an earlier call has reached as strictly is not looked at again.
  std::vector<std::pair<std::uint32_t, bool>> reach(std::size_t entry, bool is_strict);

  // The first entry that no longer matches. `start` must be 0 once the nodes are released.
  std::optional<std::size_t> next_change(std::size_t start, std::uint8_t skipped_flags,
                                         std::uint8_t required_flags);
  // The addresses of an entry's items as they are now, hashed. It needs the nodes unreleased.
  std::uint64_t glance(std::size_t entry) const;
  // A number for each entry, which is equal in two forks of one process that recorded the same.
  std::vector<std::uint64_t> digests();
  // A number that is equal in any processes that recorded the same. `describe(item, is_value)`
  // gives bytes for what is no node, string or number. It is no value if it was only passed over.
  std::uint64_t fingerprint(const nb::callable& describe);
  // The first entry in which the two graphs differ. Which objects hold the values does not count.
  std::optional<std::size_t> first_difference(const Tape& other) const;

  // An entry's items. Without `with_nodes`, which needs them unreleased, a node is `[its number]`.
  nb::list items(std::size_t entry, bool with_nodes) const;
  nb::object item_constant(std::size_t entry, std::size_t place) const;
  nb::object object(std::uint32_t node) const;
  nb::type_object type(std::uint32_t node) const {
    return nb::borrow<nb::type_object>(reinterpret_cast<PyObject*>(nodes_.at(node).type));
  }
  // The entry that first named the node, and its place there.
  std::pair<std::size_t, std::size_t> source(std::uint32_t node) const;
  bool contains(nb::handle object) const { return numbers_.contains(object.ptr()); }

  const Entry& entry(std::size_t number) const { return entries_.at(number); }
  std::size_t size() const { return entries_.size(); }
  double cost_s() const { return cost_s_; }
  std::size_t size_bytes() const {
    return entries_.size() * sizeof(Entry) + nodes_.size() * sizeof(Node) +
           items_.size() * (sizeof(PyObject*) + sizeof(std::uint32_t));
  }

 private:
  struct Node {
    PyObject* object;
    PyTypeObject* type;
    const TypeLayout* layout;
    std::uint32_t entry, place;
    std::uint32_t last_entry = kNoEntry;
    std::uint8_t reached = 0;  // 1 if leniently, and 2 if strictly.
    bool is_marked = false;
  };
  struct Items;
  // Addresses are multiples of 16, and the table's size is a power of two.
  struct AddressHash {
    std::size_t operator()(const void* address) const {
      return reinterpret_cast<std::uintptr_t>(address) * 0x9E3779B97F4A7C15ull >> 28;
    }
  };

  const TypeLayout& layout_for(PyTypeObject* type);
  bool is_constant(PyObject* object, int depth);
  double nodes_in(PyObject* object, int depth);
  bool may_afford(const Items& items);
  std::uint64_t digest_of(PyObject* constant);
  void spell(PyObject* item, bool is_value, const nb::callable& describe, std::string& text);
  void read(const Entry& entry, Items& into) const;
  void record(Entry entry, nb::handle followed);
  bool matches(const Entry& entry, const Items& now) const;
  // `held` takes the nodes that must outlast calls into Python, or all of them.
  std::optional<std::size_t> check(std::size_t start, std::uint8_t skipped_flags,
                                   std::uint8_t required_flags, std::vector<nb::object>* held,
                                   bool holds_all);
  template <class Action>
  void for_each_named_node(Action action);

  nb::object layout_of_, bookkeeping_, missing_;
  double budget_s_, most_nodes_, cost_s_ = 0;
  std::size_t owners_ = 1;  // Of the nodes.

  std::vector<Entry> entries_;
  std::vector<PyObject*> items_;
  std::vector<std::uint32_t> targets_;  // For each item, its node or kConstant.
  std::vector<Node> nodes_;
  std::size_t next_node_ = 1;  // Those before it have been recorded.
  tsl::robin_map<PyObject*, std::uint32_t, AddressHash> numbers_;

  std::deque<TypeLayout> layouts_;
  std::vector<nb::object> types_;
  tsl::robin_map<PyTypeObject*, const TypeLayout*, AddressHash> layout_by_type_;
};

}  // namespace fastloader::bindings
