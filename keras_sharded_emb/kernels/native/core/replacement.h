// Chooses the row that leaves a cache, after S3-FIFO (Yang and others, 2023).
//
// A new row waits in a short queue, and leaves from its end unless a later lookup has used it. So a
// scan displaces only its own rows. The others take turns under a clock hand, which spares a row
// once for each recent use. A row that returns soon after it left the queue skips it.
#pragma once

#include <deque>

#include "mapping.h"

namespace kse {

// A *place* holds one row. Those that the present *round* has used are never chosen.
class Replacement {
 public:
  static constexpr int64_t kBytesPerPlace = 10;

  void MakeRoom(int64_t places) { memory_.Grow(places * sizeof(Use)); }
  void SetCapacity(int64_t capacity) {
    if (capacity == capacity_) return;
    capacity_ = capacity;
    const auto is_gone = [&](int64_t place) { return place >= capacity; };
    for (const int64_t place : queue_) At(place).is_queued = !is_gone(place);
    queue_.erase(std::remove_if(queue_.begin(), queue_.end(), is_gone), queue_.end());
    departed_ = {};
  }

  void BeginRound() { ++round_, admitted_ = 0, is_exhausted_ = false; }

  // Negative places are skipped. Only a lookup `counts` as a use.
  void Touch(const int64_t* places, int64_t count, bool counts) {
    Use* const uses = memory_.As<Use>();
    const uint16_t round = round_;
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(uses + std::max<int64_t>(places[std::min(i + 24, count - 1)], 0), 1);
      if (places[i] < 0) continue;
      Use& use = uses[places[i]];
      use.hits += counts & (use.round != round) & (use.hits < kMostHits);
      use.round = round;
    }
  }

  void Admit(int64_t place, int64_t address) {
    Use& use = At(place);
    use.round = round_, use.hits = 0;
    const bool returns = !departed_.empty() && Trace(address) == Fingerprint(address);
    if (use.is_queued || returns || place >= capacity_) return;
    queue_.push_back(place);
    use.is_queued = true;
    ++admitted_;
  }

  // One of the first `used` places, all of which are taken; or -1 if the round has used them all.
  template <typename AddressAt>
  int64_t Choose(int64_t used, AddressAt&& address_at) {
    if (is_exhausted_) return -1;
    int64_t place = FromQueue(capacity_ / 10, address_at);
    if (place < 0) place = FromClock(used);
    if (place < 0) place = FromQueue(0, address_at);
    if (place < 0) place = FromClock(used);
    is_exhausted_ = place < 0;
    return place;
  }

  // A place that is likely to be chosen soon, or -1.
  int64_t Upcoming(size_t distance) const {
    return distance < queue_.size() ? int64_t{queue_[distance]} : -1;
  }

 private:
  static constexpr int kMostHits = 3;

  struct Use {
    uint16_t round;  // It wraps, which at worst spares a row once.
    uint8_t hits;
    bool is_queued;
  };

  Use& At(int64_t place) const { return memory_.As<Use>()[place]; }
  static uint16_t Fingerprint(int64_t address) { return Mix(address) | 1; }
  uint16_t& Trace(int64_t address) {
    return departed_[(Mix(address) >> 32) * departed_.size() >> 32];
  }

  template <typename AddressAt>
  int64_t FromQueue(int64_t length, AddressAt&& address_at) {
    if (departed_.empty()) departed_.resize(capacity_ + 1);
    while (int64_t(queue_.size()) > std::max(length, admitted_)) {
      const int64_t place = queue_.front();
      queue_.pop_front();
      Use& use = At(place);
      use.is_queued = false;
      if (use.hits || use.round == round_) continue;
      Trace(address_at(place)) = Fingerprint(address_at(place));
      return place;
    }
    return -1;
  }

  int64_t FromClock(int64_t used) {
    for (int64_t seen = 0; seen < (kMostHits + 1) * used; ++seen) {
      if (++hand_ >= used) hand_ = 0;
      Use& use = At(hand_);
      if (use.is_queued || use.round == round_) continue;
      if (!use.hits) return hand_;
      --use.hits;
    }
    return -1;
  }

  Mapping memory_;
  std::deque<uint32_t> queue_;
  std::vector<uint16_t> departed_;
  int64_t capacity_ = 0, admitted_ = 0, hand_ = 0;
  uint16_t round_ = 0;
  bool is_exhausted_ = false;
};

}  // namespace kse
