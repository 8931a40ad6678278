// String keys: their ids, and their way to an owner. specs/texts.py says what a key's home is.
//
// A Text has data(), size(), assign() and ==.
#pragma once

#include "index.h"
#include "route.h"

namespace kse {

// The distinct texts of a batch, numbered in the order of their first sight.
template <typename Text>
class DistinctTexts {
 public:
  // At most `most` of the texts will be added.
  DistinctTexts(const Text* texts, const int64_t* homes, int64_t most)
      : texts_(texts), homes_(homes) {
    while ((int64_t{1} << bits_) < 2 * most) ++bits_;
    slots_.assign(size_t{1} << bits_, -1);
    firsts.reserve(most);
  }

  // Returns the number of the text at `place`. `rivals` counts the earlier ones with its home.
  KSE_INLINE int32_t Add(int64_t place, int* rivals) {
    *rivals = 0;
    size_t slot = static_cast<uint64_t>(homes_[place]) * kGolden >> (64 - bits_);
    for (; slots_[slot] >= 0; slot = (slot + 1) & (slots_.size() - 1)) {
      const int64_t first = firsts[slots_[slot]];
      if (homes_[first] != homes_[place]) continue;
      if (texts_[first] == texts_[place]) return slots_[slot];
      ++*rivals;
    }
    firsts.push_back(place);
    return slots_[slot] = firsts.size() - 1;
  }

  std::vector<int32_t> firsts;

 private:
  const Text* texts_;
  const int64_t* homes_;
  int bits_ = 4;
  std::vector<int32_t> slots_;
};

// See `Kernels.identify`. `held` has the text at each address. Returns the place of a text for
// which no id is left, or -1.
template <typename Text>
int64_t Identify(const Index& index, const Text* held, const Text* texts, const int64_t* homes,
                 int64_t count, bool create, int64_t* ids) {
  struct Stray {
    int64_t place;
    bool home_is_free;
  };
  std::vector<Stray> strays;
  std::vector<int64_t> twins;
  index.Find(homes, count, ids);
  for (int64_t i = 0; i < count; ++i) {
    if (i + 16 < count && ids[i + 16] >= 0) {
      // A text may lie across two cache lines.
      __builtin_prefetch(held + ids[i + 16]);
      __builtin_prefetch(reinterpret_cast<const char*>(held + ids[i + 16] + 1) - 1);
    }
    if (ids[i] < 0 || !(held[ids[i]] == texts[i])) {
      strays.push_back({i, ids[i] < 0});
      twins.push_back(homes[i] + 1);
    }
    ids[i] = homes[i];
  }
  if (strays.empty()) return -1;
  std::vector<int64_t> addresses(twins.size());
  index.Find(twins.data(), twins.size(), addresses.data());
  DistinctTexts<Text> fresh(texts, homes, create ? strays.size() : 0);
  int64_t crowded = -1;
  for (size_t n = 0; n < strays.size(); ++n) {
    const auto [i, home_is_free] = strays[n];
    const bool is_held = addresses[n] >= 0 && held[addresses[n]] == texts[i];
    ids[i] = is_held ? twins[n] : -1;
    if (is_held || !create) continue;
    int rivals;
    fresh.Add(i, &rivals);
    if (rivals >= home_is_free + (addresses[n] < 0)) {
      crowded = i;
    } else {
      ids[i] = home_is_free && !rivals ? homes[i] : twins[n];
    }
  }
  return crowded;
}

// One feature's distinct texts, as a message for each owner. See `Kernels.write_texts`.
template <typename Text>
class TextMessages {
 public:
  TextMessages(const Text* texts, const int64_t* homes, int64_t count, const Partition& partition,
               int64_t sender, int64_t* tickets)
      : texts_(texts), distinct_(texts, homes, count), counts_(partition.ranks(), 0),
        bytes_(partition.ranks(), 0) {
    const int64_t ranks = partition.ranks();
    owners_.reserve(count);
    for (int64_t i = 0, key; i < count; ++i) {
      int rivals;
      const size_t number = distinct_.Add(i, &rivals);
      if (number < owners_.size()) {
        tickets[i] = tickets[distinct_.firsts[number]];
        continue;
      }
      const int32_t owner = owners_.emplace_back(partition.Locate(homes[i], &key));
      tickets[i] = (counts_[owner]++ * ranks + sender) * ranks + owner;
      bytes_[owner] += texts[i].size();
    }
  }

  int64_t Words(int64_t rank) const { return 1 + counts_[rank] + (bytes_[rank] + 3) / 4; }

  void Write(int32_t* words) const {
    std::vector<int32_t*> lengths;
    std::vector<char*> bytes;
    for (size_t rank = 0; rank < counts_.size(); words += Words(rank++)) {
      words[Words(rank) - 1] = 0;
      words[0] = counts_[rank];
      lengths.push_back(words + 1);
      bytes.push_back(reinterpret_cast<char*>(words + 1 + counts_[rank]));
    }
    for (size_t number = 0; number < owners_.size(); ++number) {
      const Text& text = texts_[distinct_.firsts[number]];
      *lengths[owners_[number]]++ = text.size();
      bytes[owners_[number]] = std::copy_n(text.data(), text.size(), bytes[owners_[number]]);
    }
  }

 private:
  const Text* texts_;
  DistinctTexts<Text> distinct_;
  std::vector<int32_t> owners_;
  std::vector<int64_t> counts_, bytes_;
};

// See `Kernels.read_texts`. Returns false if the messages are not those of TextMessages.
template <typename Text>
bool ReadTexts(const int32_t* words, const int32_t* lengths, int64_t ranks, const int64_t* keys,
               int64_t count, Text* texts) {
  // Each rank's part has the starts of its texts, and then their end.
  std::vector<const char*> bounds;
  std::vector<int64_t> parts = {0};
  for (int64_t rank = 0; rank < ranks; words += lengths[rank++]) {
    if (lengths[rank] < 1 || words[0] < 0 || words[0] >= lengths[rank]) return false;
    const char* next = reinterpret_cast<const char*>(words + 1 + words[0]);
    const char* const end = reinterpret_cast<const char*>(words + lengths[rank]);
    bounds.push_back(next);
    for (int64_t i = 1; i <= words[0]; ++i) {
      if (words[i] < 0 || words[i] > end - next) return false;
      bounds.push_back(next += words[i]);
    }
    parts.push_back(bounds.size());
  }
  const Divisor by_ranks(ranks);
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t number = by_ranks.Quotient(keys[i]), sender = by_ranks.Remainder(keys[i]);
    if (number >= uint64_t(parts[sender + 1] - parts[sender] - 1)) return false;
    const char* const* const bound = &bounds[parts[sender] + number];
    texts[i].assign(bound[0], bound[1] - bound[0]);
  }
  return true;
}

}  // namespace kse
