// String keys under a hash so weak that every home has two of them.
#pragma once

#include <string>

#include "support.h"
#include "texts.h"

struct TextBatch {
  explicit TextBatch(int64_t count) {
    while (count--) Add(generator() % 600);
  }
  void Add(int64_t number) {
    texts.push_back(std::string(number % 41, '\0') + std::to_string(number));
    homes.push_back(number % 300 * 2);
  }
  std::vector<std::string> texts;
  Ids homes;
};

inline void CheckIdentify() {
  kse::Index index;
  std::vector<std::string> held(600);
  std::map<std::string, int64_t> known;
  Ids keys(600);
  int64_t size = 0;
  for (const int64_t count : {0, 1, 200, 5000}) {
    const TextBatch batch(count);
    Ids ids(count), addresses(count);
    for (const bool create : {false, true}) {
      CHECK(kse::Identify(index, held.data(), batch.texts.data(), batch.homes.data(), count, create,
                          ids.data()) == -1);
      for (int64_t i = 0; i < count; ++i) {
        if (create) known.emplace(batch.texts[i], ids[i]);
        CHECK(ids[i] == (known.count(batch.texts[i]) ? known[batch.texts[i]] : -1));
      }
    }
    index.MakeRoom(size, index.Find(ids.data(), count, addresses.data()));
    index.Insert(ids.data(), count, addresses.data(), keys.data(), &size);
    for (int64_t i = 0; i < count; ++i) held[addresses[i]] = batch.texts[i];
    CHECK(size == int64_t(known.size()));
  }
  TextBatch third(2);
  third.Add(600 + third.homes[0] / 2);
  Ids ids(3);
  CHECK(kse::Identify(index, held.data(), third.texts.data(), third.homes.data(), 3, true,
                      ids.data()) == 2);
}

inline void CheckTextMessages(int64_t ranks, int64_t count) {
  const kse::Partition partition(kse::Partition::kHash, 0, ranks, ranks, 0);
  std::vector<std::vector<int32_t>> words(ranks), lengths(ranks);
  std::vector<std::vector<std::string>> expected(ranks);
  std::vector<Ids> keys(ranks);
  for (int64_t sender = 0; sender < ranks; ++sender) {
    const TextBatch batch(count * sender);
    Ids tickets(count * sender);
    const kse::TextMessages<std::string> messages(batch.texts.data(), batch.homes.data(),
                                                  tickets.size(), partition, sender, tickets.data());
    int64_t total = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) total += messages.Words(rank);
    std::vector<int32_t> sent(total);
    messages.Write(sent.data());
    for (int64_t rank = 0, start = 0; rank < ranks; start += messages.Words(rank++)) {
      words[rank].insert(words[rank].end(), &sent[start], &sent[start] + messages.Words(rank));
      lengths[rank].push_back(messages.Words(rank));
    }
    for (size_t i = 0; i < tickets.size(); ++i) {
      int64_t key;
      CHECK(tickets[i] % ranks == partition.Locate(batch.homes[i], &key));
      keys[tickets[i] % ranks].push_back(tickets[i] / ranks);
      expected[tickets[i] % ranks].push_back(batch.texts[i]);
    }
  }
  for (int64_t rank = 0; rank < ranks; ++rank) {
    std::vector<std::string> found(keys[rank].size());
    const auto read = [&] {
      return kse::ReadTexts(words[rank].data(), lengths[rank].data(), ranks, keys[rank].data(),
                            found.size(), found.data());
    };
    CHECK(read() && found == expected[rank]);
    words[rank][0] = lengths[rank][0];
    CHECK(!read());
  }
}

inline void CheckTexts() {
  CheckIdentify();
  for (const int64_t ranks : {1, 2, 7}) CheckTextMessages(ranks, 300);
}
