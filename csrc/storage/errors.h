// What goes wrong in reading. The code that meets a fault knows the cause; a caller that knows
// which file, chunk or record it was adds that with blame().
#pragma once

#include <stdexcept>
#include <string>
#include <system_error>

namespace fastloader::read {

// Python sees an OSError.
struct ReadError : std::runtime_error {
  enum class Kind { kUnreadable, kDamaged, kChanged, kMismatch };
  explicit ReadError(const std::string& text, Kind of = Kind::kUnreadable, bool named = false)
      : runtime_error(text), kind(of), is_named(named) {}

  Kind kind;
  bool is_named;  // Whether the text is a whole message, or only a cause.
};

// The bytes are not what their format allows.
inline ReadError damage(const std::string& cause) {
  return ReadError(cause, ReadError::Kind::kDamaged);
}
// What was learnt about a file no longer holds. Python opens it anew and tries again.
inline ReadError file_changed(const std::string& cause) {
  return ReadError(cause, ReadError::Kind::kChanged);
}
// The bytes are sound, but not what the user's arguments ask for. Python sees a ValueError.
inline ReadError mismatch(const std::string& cause) {
  return ReadError(cause, ReadError::Kind::kMismatch);
}

inline std::string in_quotes(const std::string& name) { return "'" + name + "'"; }

// Call it in a catch block. Throws the error again, naming `subject` unless it names another.
[[noreturn]] inline void blame(const std::string& subject) {
  try {
    throw;
  } catch (const ReadError& error) {
    if (error.is_named) throw;
    const bool is_damage = error.kind == ReadError::Kind::kDamaged;
    throw ReadError("Cannot read " + subject + ": " + error.what() + "." +
                        (is_damage ? " The file is damaged: copy or write it again." : ""),
                    error.kind, true);
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "Cannot read " + subject);
  }
}

// Runs `work`, and blames the file, and the record unless that is negative, for what it throws.
template <class Work>
auto naming_file(const std::string& name, Work&& work, std::int64_t record = -1) {
  try {
    return work();
  } catch (const std::exception&) {
    blame((record < 0 ? "" : "record " + std::to_string(record) + " of ") + in_quotes(name));
  }
}

}  // namespace fastloader::read
