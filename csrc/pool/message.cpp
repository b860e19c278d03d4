#include "pool/message.h"

#include <cstring>
#include <optional>
#include <stdexcept>

namespace fastloader {
namespace {

constexpr std::size_t kInlineBodyBytes = 60 << 10;
constexpr std::size_t kMaxSlotsInMessage = 1024;

// A record is this, then `slot_count` SlotRefs, then the body unless it is in `body_slot`.
struct Prefix {
  Header header;
  std::uint64_t slot_count;
  SlotRef body_slot;  // Of size 0 when unused.
};

template <class Plain>
void append(std::string& record, const Plain& value) {
  record.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class Plain>
Plain take(std::string_view& record) {
  if (record.size() < sizeof(Plain)) {
    throw std::runtime_error("a worker's message is damaged: it is cut short");
  }
  Plain value;
  std::memcpy(&value, record.data(), sizeof value);
  record.remove_prefix(sizeof value);
  return value;
}

}  // namespace

std::string encode(const Header& header, std::string_view body, const std::vector<Lease*>& slots,
                   Ring& ring, Owner worker) {
  if (slots.size() > kMaxSlotsInMessage) throw std::length_error("too many slots in one message");
  Prefix prefix{header, slots.size(), {}};
  if (body.size() > kInlineBodyBytes) {
    Lease spill = ring.acquire(body.size(), worker);
    std::memcpy(spill.data(), body.data(), body.size());
    prefix.body_slot = spill.ref();
    spill.hand_over();
    body = {};
  }
  std::string record;
  record.reserve(sizeof prefix + slots.size() * sizeof(SlotRef) + body.size());
  append(record, prefix);
  for (Lease* slot : slots) {
    append(record, slot->ref());
    slot->hand_over();
  }
  return record.append(body);
}

Message decode(std::string_view record, Ring& ring, Owner worker, Owner receiver) {
  const auto prefix = take<Prefix>(record);
  if (prefix.header.kind > Kind::kDone) {
    throw std::runtime_error("a worker's message is damaged: it is of no known kind");
  }
  Message message;
  message.header = prefix.header;
  for (std::uint64_t i = 0; i < prefix.slot_count; ++i) {
    message.slots.push_back(ring.adopt(take<SlotRef>(record), worker, receiver));
  }
  if (prefix.body_slot.size_bytes == 0) {
    message.body = record;
  } else {
    const Lease spill = ring.adopt(prefix.body_slot, worker, receiver);
    message.body.assign(reinterpret_cast<const char*>(spill.data()), spill.size_bytes());
  }
  return message;
}

}  // namespace fastloader
