#include "cache/chunk_loader.h"

#include <algorithm>

namespace fastloader::read {
namespace {

using Mode = ChunkCache::Mode;

constexpr std::size_t kRoundChunks = 512;

template <class Work>
void naming(const Chunk& chunk, Work&& work) {
  try {
    if (chunk.size_bytes() > kMaxChunkBytes) throw ReadError("it is over the limit of 4 GiB");
    work();
  } catch (const std::exception&) {
    blame(chunk.describe());
  }
}

}  // namespace

void Chunk::load(std::byte* into, Counters& counters) {
  ReadBatch reads(&counters);
  naming(*this, [&] {
    request(reads, counters);
    reads.then([&] { decode(reads, into, counters); });
    reads.flush();
  });
}

bool ChunkLoader::acquire(Need& need, Mode mode, bool* no_room) {
  need.lease =
      cache_->acquire(need.chunk->key(), need.chunk->size_bytes(), mode, no_room, cancelled_);
  return static_cast<bool>(need.lease);
}

bool ChunkLoader::use_if_ready(Chunk& chunk) {
  Need need{&chunk, true};
  if (!acquire(need, Mode::kIfReady)) return false;
  take(need);
  return true;
}

void ChunkLoader::finish() {
  // In the order that a sampler planned, a batch needs no more room than the sampler's mix.
  if (cache_ && needs_.size() > 1 && cache_->is_any_awaited()) {
    for (Need& need : needs_) need.turn = cache_->turn_of(need.chunk->key());
    std::stable_sort(needs_.begin(), needs_.end(),
                     [](const Need& a, const Need& b) { return a.turn < b.turn; });
  }
  for (Need& need : needs_) {
    if (is_set(cancelled_)) return;
    claim(need) ? take(need) : busy_.push_back(&need);
  }
  finish_claims();
}

void ChunkLoader::finish_claims() {
  load_round();
  // By now, whoever was decoding these has had some time.
  for (Need* need : std::exchange(busy_, {})) {
    if (is_set(cancelled_) || !acquire(*need, Mode::kWait)) return;
    take(*need);
    load_round();
  }
}

// False if another reader is at the chunk.
bool ChunkLoader::claim(Need& need) {
  if (!need.is_cached) return true;
  bool no_room = false;
  if (acquire(need, Mode::kIfRoom, &no_room)) return true;
  if (!no_room) return false;
  // Whoever waits for room while keeping some could be waiting for itself.
  finish_claims();
  return acquire(need, Mode::kIfIdle);
}

void ChunkLoader::take(Need& need) {
  if (need.lease) ++(need.lease.must_fill() ? counters_.cache_misses : counters_.cache_hits);
  if (need.lease && !need.lease.must_fill()) {
    need.lease.used(use_(*need.chunk, need.lease.data()));
    need.lease = {};
    return;
  }
  naming(*need.chunk, [&] { need.chunk->request(reads_, counters_); });
  round_.push_back(&need);
  round_bytes_ += need.chunk->size_bytes();
  // Holding many leases keeps other readers waiting, which only a network is worth.
  if (round_bytes_ >= ReadBatch::round_bytes(need.chunk->is_slow()) ||
      round_.size() >= kRoundChunks) {
    load_round();
  }
}

void ChunkLoader::load_round() {
  if (round_.empty()) return;
  std::size_t uncached_bytes = 0;
  for (const Need* need : round_) {
    if (!need->lease && !need->into) {
      uncached_bytes = std::max(uncached_bytes, need->chunk->size_bytes());
    }
  }
  reads_.then([this, uncached = reads_.scratch(uncached_bytes)] {
    for (Need* need : round_) {
      std::byte* into = need->lease ? need->lease.data() : need->into ? need->into : uncached;
      naming(*need->chunk, [&] { need->chunk->decode(reads_, into, counters_); });
      if (need->lease) need->lease.publish();
      if (!need->into) need->lease.used(use_(*need->chunk, into));
      need->lease = {};
    }
  });
  reads_.flush();
  round_.clear();
  round_bytes_ = 0;
}

}  // namespace fastloader::read
