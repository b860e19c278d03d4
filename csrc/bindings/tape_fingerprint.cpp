// Tape::fingerprint, which spells a graph out without its addresses and hashes that.
#include <algorithm>
#include <stdexcept>

#include "bindings/tape.h"
#include "storage/digest.h"

namespace fastloader::bindings {
namespace {

constexpr std::size_t kHashedAtOnceBytes = 1 << 16;

void spell_number(std::uint64_t number, std::string& text) {
  text.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void spell_bytes(char kind, const void* data, std::size_t size_bytes, std::string& text) {
  text += kind;
  spell_number(size_bytes, text);
  text.append(static_cast<const char*>(data), size_bytes);
}

std::uint64_t digest_text(const std::string& text) {
  return read::digest({reinterpret_cast<const std::byte*>(text.data()), text.size()}, 1);
}

void shorten(std::string& text) {
  const std::uint64_t digest = digest_text(text);
  text.clear();
  spell_number(digest, text);
}

}  // namespace

void Tape::spell(PyObject* item, bool is_value, const nb::callable& describe, std::string& text) {
  int overflow = 0;
  if (PyUnicode_CheckExact(item)) {
    const auto width = static_cast<std::size_t>(PyUnicode_KIND(item));
    spell_bytes(static_cast<char>(width), PyUnicode_DATA(item), width * PyUnicode_GET_LENGTH(item),
                text);
  } else if (PyBytes_CheckExact(item)) {
    spell_bytes('b', PyBytes_AS_STRING(item), PyBytes_GET_SIZE(item), text);
  } else if (PyFloat_CheckExact(item)) {
    const double value = PyFloat_AS_DOUBLE(item);
    spell_bytes('f', &value, sizeof value, text);
  } else if (item == Py_None || item == missing_.ptr() || PyBool_Check(item)) {
    text += item == Py_None ? 'N' : item == Py_True ? 'T' : item == Py_False ? 'F' : 'M';
  } else if (PyTuple_CheckExact(item) && is_value) {
    text += 't';
    spell_number(PyTuple_GET_SIZE(item), text);
    for (nb::handle member : nb::handle(item)) spell(member.ptr(), true, describe, text);
  } else if (const long long value =
                 PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : 0;
             PyLong_CheckExact(item) && !overflow) {
    text += 'i';
    spell_number(static_cast<std::uint64_t>(value), text);
  } else {
    const auto described = nb::cast<nb::bytes>(describe(nb::handle(item), is_value));
    spell_bytes('d', described.data(), described.size(), text);
  }
}

std::uint64_t Tape::fingerprint(const nb::callable& describe) {
  if (owners_ == 0) throw std::logic_error("the tape has released its nodes");
  std::string text, member;
  for (const Entry& each : entries_) {
    const char* const type_name = nodes_[each.node].type->tp_name;
    spell_bytes(static_cast<char>(each.aspect), type_name, std::strlen(type_name), text);
    spell_number(each.node, text);
    spell_number(each.count, text);
    std::uint64_t unordered = 0;  // A set of strings has another order in each interpreter.
    for (std::size_t i = each.first; i < each.first + each.count; ++i) {
      std::string& into = each.aspect == Aspect::kSet ? member : text;
      if (targets_[i] == kConstant) {
        const bool is_value = !each.is_shallow || is_constant(items_[i], 0);
        spell(items_[i], is_value, describe, into);
      } else {
        into += 'n';
        spell_number(targets_[i], into);
      }
      if (!member.empty()) unordered += digest_text(std::exchange(member, {}));
      if (text.size() > kHashedAtOnceBytes) shorten(text);
    }
    spell_number(unordered, text);
  }
  return digest_text(text);
}

}  // namespace fastloader::bindings
