#include "sources/records/pickled_array.h"

#include <algorithm>
#include <initializer_list>
#include <map>
#include <string_view>

namespace fastloader::read {
namespace {

// An array of NumPy's 64 axes takes about 130.
constexpr int kMaxOpcodes = 512;
constexpr std::size_t kMaxAxes = 64;
// Longer strings can only be the elements, and are skipped.
constexpr std::uint64_t kMaxNameBytes = 64;

struct Item {
  enum Kind { kMark, kNone, kInt, kText, kBytes, kGlobal, kTuple, kDict, kDtype, kBlank, kArray };
  Kind kind = kNone;
  std::int64_t number = 0;  // For a dtype, the size of an element once its state is set.
  std::string text;
  Span span;
  bool is_latin1 = false;
  std::vector<std::size_t> items;
};

struct NotPlain {
  std::string reason;
};

std::string printable(std::string text) {
  for (char& letter : text) letter = letter >= ' ' && letter <= '~' ? letter : '?';
  return text;
}

// The size of an element of a type such as "f4" or "U12", or zero if it is not a plain one.
std::int64_t element_bytes(const std::string& code) {
  if (code.size() < 2 || code.size() > 9 || code[1] == '0' ||
      code.find_first_not_of("0123456789", 1) != std::string::npos)
    return 0;
  const std::int64_t size = std::stoll(code.substr(1));
  if (code[0] == 'S' || code[0] == 'U') return code[0] == 'U' ? 4 * size : size;
  constexpr std::string_view kKnown = " b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 f16 c8 c16 c32 M8 m8 ";
  return kKnown.find(" " + code + " ") == std::string_view::npos ? 0 : size;
}

// Python's unpickling machine, with descriptions in place of objects.
class Machine {
 public:
  Machine(Record& record, Span pickle) : record_(record), next_(pickle.offset), end_(pickle.end()) {
    heap_.reserve(48);
  }

  std::optional<Value> run() {
    for (int count = 0; count < kMaxOpcodes; ++count) {
      const auto opcode = static_cast<unsigned char>(number(1));
      if (missed_) return std::nullopt;
      if (opcode == '.') {
        expect(stack_.size() == 1 && heap_[pop()].kind == Item::kArray);
        return array_;
      }
      step(opcode);
      if (missed_) return std::nullopt;
    }
    throw NotPlain{};
  }

 private:
  static void expect(bool condition) {
    if (!condition) throw NotPlain{};
  }

  Span skip(std::uint64_t size_bytes) {
    if (size_bytes > end_ - next_) throw NotPlain{"it ends too soon"};
    return {std::exchange(next_, next_ + size_bytes), size_bytes};
  }

  // After a miss these give empty results, and the run is abandoned.
  std::string text_at(Span span) {
    const std::byte* bytes = missed_ ? nullptr : record_.peek(span);
    missed_ = !bytes;
    return bytes ? std::string(reinterpret_cast<const char*>(bytes), span.size) : std::string();
  }

  std::uint64_t number(std::uint64_t size_bytes) {
    if (missed_) return 0;
    std::byte wide[8] = {};
    const std::string bytes = text_at(skip(size_bytes));
    std::memcpy(wide, bytes.data(), bytes.size());
    return load_little<std::uint64_t>(wide);
  }

  std::string line() {
    std::string text;
    for (char letter; (letter = static_cast<char>(number(1))) != '\n' && !missed_; text += letter)
      expect(text.size() < kMaxNameBytes);
    return text;
  }

  Item& push(Item::Kind kind, std::int64_t value = 0, std::string text = {}) {
    stack_.push_back(heap_.size());
    return heap_.emplace_back(Item{kind, value, std::move(text), {}, false, {}});
  }

  std::size_t top() const {
    expect(!stack_.empty());
    return stack_.back();
  }

  std::size_t pop() {
    const std::size_t item = top();
    stack_.pop_back();
    return item;
  }

  void push_string(Item::Kind kind, std::uint64_t length_bytes) {
    const Span span = skip(number(length_bytes));
    push(kind, 0, span.size <= kMaxNameBytes ? text_at(span) : "").span = span;
  }

  void push_tuple(std::size_t size, bool has_mark) {
    expect(size + has_mark <= stack_.size());
    std::vector<std::size_t> items(stack_.end() - size, stack_.end());
    stack_.resize(stack_.size() - size - has_mark);
    push(Item::kTuple).items = std::move(items);
  }

  void push_global(const std::string& module, const std::string& name) {
    if (missed_) return;
    std::string path = module + "." + name;
    // NumPy 2 renamed its core.
    if (path.rfind("numpy._core.", 0) == 0) path.erase(6, 1);
    for (const char* known :
         {"numpy.core.multiarray._reconstruct", "numpy.core.numeric._frombuffer", "numpy.ndarray",
          "numpy.dtype", "_codecs.encode", "__builtin__.bytes"}) {
      if (path == known) return void(push(Item::kGlobal, 0, name));
    }
    throw NotPlain{"it refers to " + printable(module + "." + name)};
  }

  void step(unsigned char opcode) {
    // clang-format off
    switch (opcode) {
      case 0x80: return expect(number(1) <= 5);                                       // PROTO
      case 0x95: return void(skip(8));                                                // FRAME
      case '(': return void(push(Item::kMark));
      case 'N': return void(push(Item::kNone));
      case '}': return void(push(Item::kDict));
      case 0x88: return void(push(Item::kInt, 1));                                    // NEWTRUE
      case 0x89: return void(push(Item::kInt, 0));                                    // NEWFALSE
      case 'K': return void(push(Item::kInt, number(1)));
      case 'M': return void(push(Item::kInt, number(2)));
      case 'J': return void(push(Item::kInt, static_cast<std::int32_t>(number(4))));
      case 0x8a: return push_long();
      case 0x8c: return push_string(Item::kText, 1);
      case 'X': return push_string(Item::kText, 4);
      case 0x8d: return push_string(Item::kText, 8);
      case 'C': return push_string(Item::kBytes, 1);
      case 'B': return push_string(Item::kBytes, 4);
      case 0x8e: case 0x96: return push_string(Item::kBytes, 8);                      // BYTEARRAY8
      case ')': return push_tuple(0, false);
      case 0x85: case 0x86: case 0x87: return push_tuple(opcode - 0x84, false);
      case 't': return push_tuple(items_above_mark(), true);
      case 0x94: return remember(memo_.size());                                       // MEMOIZE
      case 'q': return remember(number(1));
      case 'r': return remember(number(4));
      case 'h': return recall(number(1));
      case 'j': return recall(number(4));
      case 'c': { const std::string module = line(); return push_global(module, line()); }
      case 0x93: return push_global_from_stack();
      case 'R': return call();
      case 'b': return set_state();
      default: throw NotPlain{};
    }
    // clang-format on
  }

  void push_long() {
    const std::uint64_t size_bytes = number(1);
    if (missed_) return;
    expect(size_bytes >= 1 && size_bytes <= 8);
    const std::uint64_t value = number(size_bytes);
    expect(value >> (8 * size_bytes - 1) == 0);
    push(Item::kInt, static_cast<std::int64_t>(value));
  }

  std::size_t items_above_mark() const {
    const auto is_mark = [this](std::size_t item) { return heap_[item].kind == Item::kMark; };
    return std::find_if(stack_.rbegin(), stack_.rend(), is_mark) - stack_.rbegin();
  }

  void remember(std::uint64_t key) { memo_[key] = top(); }

  void recall(std::uint64_t key) {
    if (missed_) return;
    expect(memo_.count(key) > 0);
    stack_.push_back(memo_[key]);
  }

  void push_global_from_stack() {
    const Item &name = heap_[pop()], &module = heap_[pop()];
    expect(name.kind == Item::kText && module.kind == Item::kText);
    push_global(std::string(module.text), std::string(name.text));
  }

  // Whether a tuple has just these kinds of items.
  bool holds(const Item& tuple, std::initializer_list<Item::Kind> kinds) const {
    return tuple.kind == Item::kTuple &&
           std::equal(kinds.begin(), kinds.end(), tuple.items.begin(), tuple.items.end(),
                      [this](Item::Kind kind, std::size_t i) { return heap_[i].kind == kind; });
  }

  void call() {
    // Copies, because a push moves the heap.
    const Item arguments = heap_[pop()], function = heap_[pop()];
    expect(function.kind == Item::kGlobal);
    const auto is = [&](const char* name, std::initializer_list<Item::Kind> kinds) {
      return function.text == name && holds(arguments, kinds);
    };
    const auto argument = [&](std::size_t i) { return heap_[arguments.items[i]]; };
    if (is("_reconstruct", {Item::kGlobal, Item::kTuple, Item::kBytes})) {
      expect(argument(0).text == "ndarray");
      push(Item::kBlank);
    } else if (is("dtype", {Item::kText, Item::kInt, Item::kInt})) {
      push(Item::kDtype, 0, argument(0).text);
    } else if (is("bytes", {})) {
      push(Item::kBytes);
    } else if (is("encode", {Item::kText, Item::kText}) && argument(1).text == "latin1") {
      const Item text = argument(0);
      Item& bytes = push(Item::kBytes, 0, text.text);
      bytes.span = text.span;
      bytes.is_latin1 = true;
    } else if (is("_frombuffer", {Item::kBytes, Item::kDtype, Item::kTuple, Item::kText})) {
      const std::string order = argument(3).text;
      expect(order == "C" || order == "F");
      describe_array(argument(0), argument(1), argument(2), order == "F");
      push(Item::kArray);
    } else if (is("_frombuffer",
                  {Item::kBytes, Item::kDtype, Item::kTuple, Item::kText, Item::kTuple})) {
      expect(argument(3).text == "K");
      describe_array(argument(0), argument(1), argument(2), false);
      set_axes(argument(4));
      push(Item::kArray);
    } else {
      throw NotPlain{};
    }
  }

  void set_state() {
    const Item& state = heap_[pop()];
    Item& target = heap_[top()];
    if (target.kind == Item::kDtype && target.number == 0) return set_dtype_state(target, state);
    expect(target.kind == Item::kBlank &&
           holds(state, {Item::kInt, Item::kTuple, Item::kDtype, Item::kInt, Item::kBytes}));
    const auto field = [&](std::size_t i) -> const Item& { return heap_[state.items[i]]; };
    expect(field(0).number == 1);
    describe_array(field(4), field(2), field(1), field(3).number != 0);
    array_.to_native_order = true;
    target.kind = Item::kArray;
  }

  void set_dtype_state(Item& dtype, Item state) {
    const std::int64_t item_bytes = element_bytes(dtype.text);
    if (item_bytes == 0) throw NotPlain{"its dtype is '" + printable(dtype.text) + "'"};
    if (dtype.text == "M8" || dtype.text == "m8") {
      expect(state.items.size() == 9);
      dtype.text += time_unit(heap_[state.items.back()]);
      state.items.pop_back();
    }
    expect(holds(state, {Item::kInt, Item::kText, Item::kNone, Item::kNone, Item::kNone, Item::kInt,
                         Item::kInt, Item::kInt}));
    const std::string& order = heap_[state.items[1]].text;
    const std::int64_t stated_bytes = heap_[state.items[5]].number;
    expect((order == "<" || order == ">" || order == "|") &&
           (stated_bytes == -1 || stated_bytes == item_bytes));
    dtype.text = order + dtype.text;
    dtype.number = item_bytes;
  }

  std::string time_unit(const Item& metadata) const {
    expect(holds(metadata, {Item::kNone, Item::kTuple}) ||
           holds(metadata, {Item::kDict, Item::kTuple}));
    const Item& unit = heap_[metadata.items[1]];
    expect(holds(unit, {Item::kBytes, Item::kInt, Item::kInt, Item::kInt}));
    const std::string& name = heap_[unit.items[0]].text;
    const std::int64_t multiple = heap_[unit.items[1]].number;
    constexpr std::string_view kUnits = " Y M W D h m s ms us ns ps fs as ";
    expect(name.size() <= 2 && kUnits.find(" " + name + " ") != std::string_view::npos &&
           multiple >= 1 && multiple < (std::int64_t{1} << 31));
    return "[" + std::to_string(multiple) + name + "]";
  }

  std::vector<std::int64_t> integers(const Item& tuple) const {
    expect(tuple.items.size() <= kMaxAxes);
    std::vector<std::int64_t> numbers;
    for (const std::size_t item : tuple.items) {
      expect(heap_[item].kind == Item::kInt);
      numbers.push_back(heap_[item].number);
    }
    return numbers;
  }

  void describe_array(const Item& elements, const Item& dtype, const Item& shape, bool is_fortran) {
    expect(dtype.number > 0 && array_.form == Form::kBytes);  // Only one array to a pickle.
    array_.span = elements.span;
    array_.dtype = dtype.text;
    array_.shape = integers(shape);
    const auto size_bytes = array_bytes(array_.shape, static_cast<std::uint64_t>(dtype.number));
    if (!size_bytes ||
        (elements.is_latin1 ? *size_bytes > elements.span.size : *size_bytes != elements.span.size))
      throw NotPlain{"its shape does not fit its bytes"};
    array_.form = elements.is_latin1 ? Form::kLatin1Array : Form::kArray;
    if (is_fortran && array_.shape.size() > 1) {
      std::reverse(array_.shape.begin(), array_.shape.end());
      for (auto axis = array_.shape.size(); axis-- > 0;) array_.axes.push_back(axis);
    }
  }

  void set_axes(const Item& tuple) {
    array_.axes = integers(tuple);
    expect(array_.axes.size() == array_.shape.size());
    for (std::size_t axis = 0; axis < array_.axes.size(); ++axis)
      expect(std::count(array_.axes.begin(), array_.axes.end(), std::int64_t(axis)) == 1);
  }

  Record& record_;
  std::uint64_t next_, end_;
  bool missed_ = false;
  std::vector<Item> heap_;
  std::vector<std::size_t> stack_;
  std::map<std::uint64_t, std::size_t> memo_;
  Value array_;
};

}  // namespace

std::optional<Value> find_pickled_array(Record& record, Span pickle) {
  // What follows the elements will be needed too, so both ends are asked for at once.
  constexpr std::uint64_t kTailBytes = 256;
  if (record.is_in_file() && pickle.size > kTailBytes) {
    const bool has_head = record.peek({pickle.offset, kTailBytes});
    if (!record.peek({pickle.end() - kTailBytes, kTailBytes}) || !has_head) return std::nullopt;
  }
  try {
    return Machine(record, pickle).run();
  } catch (const NotPlain& refusal) {
    return Value{Form::kBytes, pickle, refusal.reason, {}};
  }
}

}  // namespace fastloader::read
