#include "sources/arrays/order_watch.h"

#include <algorithm>

namespace fastloader::read {

OrderWatch::Order OrderWatch::note(std::int64_t row, std::int64_t count, std::uint64_t across) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  // Chance must not reach these in a long training. A sweep asks for far more, so it must prove
  // more.
  constexpr int kProof = 4, kProofOfSweep = 7, kHighestScore = 12;
  // A worker jumps between its batches, so one jump does not undo all that it has shown.
  constexpr int kJump = 2;

  std::array<std::int64_t, 2 * kLongestLag> before;
  for (std::size_t i = 0; i < before.size(); ++i) before[i] = rows_[i].load(kRelaxed);
  if (across_.exchange(across, kRelaxed) != across && before[0] != 0) {
    sweeping_for_.store(kHighestScore, kRelaxed);
  }
  const int sweeping_for = sweeping_for_.load(kRelaxed);
  int score = score_.load(kRelaxed);

  ++row;
  if (std::count(before.begin(), before.begin() + kLongestLag, row) == 0) {
    bool continues = false;
    for (std::size_t lag = 1; lag <= (sweeping_for ? 1 : kLongestLag); ++lag) {
      const std::int64_t last = before[lag - 1], earlier = before[2 * lag - 1], step = row - last;
      continues |= last != 0 && step > 0 &&
                   (step == 1 || step == count || (earlier != 0 && step == last - earlier));
    }
    score = std::clamp(continues ? score + 1 : score - kJump, 0, kHighestScore);
    score_.store(score, kRelaxed);
    sweeping_for_.store(std::max(0, sweeping_for - 1), kRelaxed);
    for (std::size_t i = 0; i < before.size(); ++i)
      rows_[i].store(i ? before[i - 1] : row, kRelaxed);
  }
  if (sweeping_for) return score >= kProofOfSweep ? Order::kSweeping : Order::kNone;
  return score >= kProof ? Order::kAlongRows : Order::kNone;
}

}  // namespace fastloader::read
