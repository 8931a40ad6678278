// All features' requests as one message for each rank. `Routes` in kernels/interface.py has the
// format.
#pragma once

#include <utility>

#include "route.h"

namespace kse {

constexpr int64_t kFaultWords = 4;

struct RequestForm {
  bool short_keys, has_splits, has_weights;

  int64_t HeaderWords() const { return 1 + has_splits; }
  int64_t BodyWords(int64_t keys, int64_t bags) const {
    return keys * (2 - short_keys + has_weights) + bags * has_splits;
  }
};

// Copies 4-byte or 8-byte values, which a message does not align. Returns the words that it took.
template <typename Value>
int64_t CopyWords(void* target, const void* source, int64_t count) {
  if (count) std::memcpy(target, source, count * sizeof(Value));
  return count * sizeof(Value) / 4;
}

// `words` has room for all messages, which follow each other in the order of the ranks.
inline void WriteRequests(const std::vector<RequestForm>& forms, const std::vector<Route>& routes,
                          const int64_t* fault, int64_t ranks, int32_t* words) {
  std::vector<int64_t> next_key(routes.size(), 0), next_bag(routes.size(), 0);
  for (int64_t rank = 0; rank < ranks; ++rank) {
    words += CopyWords<int64_t>(words, fault, 2);
    for (size_t i = 0; i < routes.size(); ++i) {
      *words++ = routes[i].key_counts[rank];
      if (forms[i].has_splits) *words++ = routes[i].bag_counts[rank];
    }
    for (size_t i = 0; i < routes.size(); ++i) {
      const Route& route = routes[i];
      const int64_t keys = route.key_counts[rank], bags = route.bag_counts[rank];
      const int64_t* const first = route.keys.data() + next_key[i];
      if (forms[i].short_keys) {
        words = std::copy_n(first, keys, words);
      } else {
        words += CopyWords<int64_t>(words, first, keys);
      }
      if (forms[i].has_splits) words = std::copy_n(route.lengths.data() + next_bag[i], bags, words);
      if (forms[i].has_weights) {
        words += CopyWords<float>(words, route.weights.data() + next_key[i], keys);
      }
      next_key[i] += keys;
      next_bag[i] += bags;
    }
  }
}

// The messages that have reached one rank.
class Arrivals {
 public:
  // Returns false if a message is not what the forms say. `faults` takes two numbers a rank.
  bool Open(const std::vector<RequestForm>& forms, const int32_t* words, const int32_t* lengths,
            int64_t ranks, int64_t* faults) {
    forms_ = forms;
    ranks_ = ranks;
    parts_.resize(forms.size() * ranks);
    int64_t header_words = kFaultWords;
    for (const RequestForm& form : forms) header_words += form.HeaderWords();
    for (int64_t rank = 0; rank < ranks; words += lengths[rank++]) {
      if (lengths[rank] < header_words) return false;
      const int32_t* header = words + CopyWords<int64_t>(faults + 2 * rank, words, 2);
      int64_t used = header_words;
      for (size_t i = 0; i < forms.size(); header += forms[i++].HeaderWords()) {
        const Part part = {words + used, header[0], header[forms[i].has_splits]};
        used += forms[i].BodyWords(part.keys, part.bags);
        if (part.keys < 0 || part.bags < 0 || used > lengths[rank]) return false;
        parts_[i * ranks + rank] = part;
      }
      if (used != lengths[rank]) return false;
    }
    return true;
  }

  int32_t Keys(int64_t feature, int64_t rank) const { return At(feature, rank).keys; }
  int32_t Bags(int64_t feature, int64_t rank) const { return At(feature, rank).bags; }

  // Joins the ranks' requests for a feature. What its form lacks is not written.
  void Read(int64_t feature, int64_t* keys, int64_t* splits, float* weights) const {
    const RequestForm form = forms_[feature];
    if (form.has_splits) *splits = 0;
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      const Part part = At(feature, rank);
      const int32_t* words = part.words;
      if (form.short_keys) {
        std::copy_n(words, part.keys, keys);
        words += part.keys;
      } else {
        words += CopyWords<int64_t>(keys, words, part.keys);
      }
      keys += part.keys;
      for (int64_t bag = 0; form.has_splits && bag < part.bags; ++bag, ++splits) {
        splits[1] = splits[0] + *words++;
      }
      if (form.has_weights) weights += CopyWords<float>(weights, words, part.keys);
    }
  }

 private:
  struct Part {
    const int32_t* words;
    int32_t keys, bags;
  };
  const Part& At(int64_t feature, int64_t rank) const { return parts_[feature * ranks_ + rank]; }

  std::vector<RequestForm> forms_;
  std::vector<Part> parts_;
  int64_t ranks_ = 0;
};

// The bags that pool a feature's answers. They point into the route and the feature.
inline Bags AnswerBags(const Route& route, const Bags& feature) {
  Bags bags = feature;
  bags.ids = route.positions.data();
  bags.id_count = route.positions.size();
  if (!route.asks_for_rows) {
    bags.splits = route.splits.data();
    bags.weights = nullptr;
  }
  return bags;
}

// Many features' bags in one array, so that they can be one tensor. Each has a header of four
// numbers, its ids, any splits and any weights.
inline int64_t StoredLength(const Bags& bags) {
  return 4 + bags.id_count + (bags.splits ? bags.bag_count + 1 : 0) +
         (bags.weights ? (bags.id_count + 1) / 2 : 0);
}

inline void StoreBags(const Bags& bags, int64_t* stored) {
  stored[StoredLength(bags) - 1] = 0;  // An odd number of weights leaves half of it unwritten.
  const int64_t header[] = {bags.id_count, bags.bag_count, !!bags.splits, !!bags.weights};
  stored = std::copy_n(bags.ids, bags.id_count, std::copy_n(header, 4, stored));
  if (bags.splits) stored = std::copy_n(bags.splits, bags.bag_count + 1, stored);
  if (bags.weights) CopyWords<float>(stored, bags.weights, bags.id_count);
}

inline std::vector<Bags> StoredBags(const int64_t* stored, int64_t length) {
  std::vector<Bags> all;
  for (const int64_t* const end = stored + length; stored < end;) {
    Bags bags = {stored + 4, nullptr, nullptr, stored[0], stored[1]};
    const int64_t* rest = bags.ids + bags.id_count;
    if (stored[2]) bags.splits = std::exchange(rest, rest + bags.bag_count + 1);
    if (stored[3]) bags.weights = reinterpret_cast<const float*>(rest);
    stored += StoredLength(bags);
    all.push_back(bags);
  }
  return all;
}

}  // namespace kse
