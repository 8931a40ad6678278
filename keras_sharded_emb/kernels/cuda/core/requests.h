// Writes all features' requests as one message for each rank, and the bags that pool the answers.
// `Routes` in kernels/interface.py has the format, and route.h has the terms.
//
// The host must learn the messages' sizes anyway, so it also chooses each feature's way to ask and
// lays the messages out. That takes a few numbers for each segment, and none for an id.
#pragma once

#include "route.h"

namespace kse::cuda {

// Each message starts with the result of kse_find_bad_id, which is two int64 numbers.
constexpr int64_t kBadIdWords = 4;

// Returns the words of a feature's counts in the header of a message.
inline int64_t HeaderWords(const kse_request_spec& spec) { return spec.has_splits ? 2 : 1; }

// Where a segment's lengths and weights start, and where it ends, in words after its first key.
struct BodyOffsets {
  KSE_SHARED BodyOffsets(const kse_request_spec& spec, int64_t key_count, int64_t request_count)
      : lengths(spec.has_short_keys ? key_count : 2 * key_count),
        weights(lengths + (spec.has_splits ? request_count : 0)),
        end(weights + (spec.has_weights ? key_count : 0)) {}

  int64_t lengths, weights, end;
};

// What a segment asks for, and where that is among the words of all messages.
struct Segment {
  int64_t header, body;
  int32_t key_count, request_count;
  int32_t first_request;  // Among its feature's.
  int32_t asks_for_rows;  // The same in all of a feature's segments.
};

// Returns the segments with their counts. A feature that may merge asks for rows, unless there are
// more of those than parts.
inline std::vector<Segment> ChooseRequests(const FeatureList& list, const GroupedIds& ids,
                                           const std::vector<SegmentStart>& starts) {
  std::vector<Segment> segments(starts.size() - 1);
  for (size_t feature = 0; feature < list.features.size(); ++feature) {
    const auto count = [&](int64_t owner, int32_t SegmentStart::*field) {
      const int64_t segment = ids.SegmentOf(owner, feature);
      return starts[segment + 1].*field - starts[segment].*field;
    };
    int64_t rows = 0;
    int64_t parts = 0;
    for (int64_t owner = 0; owner < list.ranks; ++owner) {
      rows += count(owner, &SegmentStart::rows);
      parts += count(owner, &SegmentStart::parts);
    }
    const bool by_rows = list.features[feature].spec.may_merge && rows <= parts;
    int32_t requests = 0;
    for (int64_t owner = 0; owner < list.ranks; ++owner) {
      Segment& segment = segments[ids.SegmentOf(owner, feature)];
      segment.asks_for_rows = by_rows;
      segment.key_count = count(owner, by_rows ? &SegmentStart::rows : &SegmentStart::ids);
      segment.request_count = count(owner, by_rows ? &SegmentStart::rows : &SegmentStart::parts);
      segment.first_request = requests;
      requests += segment.request_count;
    }
  }
  return segments;
}

// Gives each segment its words in the messages, and writes all of `routed` but the words. Returns
// the number of those.
inline int64_t LayOutMessages(const FeatureList& list, const GroupedIds& ids,
                              std::vector<Segment>& segments, const kse_routed& routed) {
  int64_t header_words = kBadIdWords;
  for (const Feature& feature : list.features) header_words += HeaderWords(feature.spec);
  int64_t start = 0;
  for (int64_t owner = 0; owner < list.ranks; ++owner) {
    int64_t header = start + kBadIdWords;
    int64_t body = start + header_words;
    for (size_t number = 0; number < list.features.size(); ++number) {
      const Feature& feature = list.features[number];
      Segment& segment = segments[ids.SegmentOf(owner, number)];
      const BodyOffsets offsets(feature.spec, segment.key_count, segment.request_count);
      segment.header = header;
      segment.body = body;
      header += HeaderWords(feature.spec);
      body += offsets.end;
      routed.request_counts[number * list.ranks + owner] = segment.request_count;
      routed.word_counts[number * list.ranks + owner] = HeaderWords(feature.spec) + offsets.end;
      // The last owner's value stays.
      routed.answer_counts[number] = segment.asks_for_rows
                                         ? feature.bags.id_count
                                         : segment.first_request + segment.request_count;
    }
    Require(body <= INT32_MAX, "A lookup's message has over 2^31 values. Use smaller batches.");
    routed.lengths[owner] = body - start;
    start = body;
  }
  return start;
}

// Writes an int64 number as two words, which a message does not align.
KSE_DEVICE void WriteLong(int32_t* words, int64_t number) {
  words[0] = int32_t(number);
  words[1] = int32_t(number >> 32);
}

// Writes each segment's counts. The first segment of a message also writes the bad id.
struct WriteHeaders : KernelBase {
  GroupedIds ids;
  const Segment* segments;
  int32_t* words;
  int64_t bad_feature, bad_id;

  KSE_DEVICE void operator()(int64_t number) const {
    const int64_t feature = number % ids.feature_count;
    const Segment& segment = segments[number];
    int32_t* const header = words + segment.header;
    header[0] = segment.key_count;
    if (ids.features[feature].spec.has_splits) header[1] = segment.request_count;
    if (feature) return;
    WriteLong(header - kBadIdWords, bad_feature);
    WriteLong(header - kBadIdWords + 2, bad_id);
  }
};

// Writes the key and the weight of the id at each position, and the length of a request that starts
// there.
struct WriteBodies : KernelBase {
  GroupedIds ids;
  const Segment* segments;
  int32_t* words;

  KSE_DEVICE void operator()(int64_t position) const {
    const int32_t index = ids.indices[position];
    const LocatedId id = ids.located[index];
    const Feature& feature = ids.features[id.feature];
    const int64_t number = ids.SegmentOf(id.owner, id.feature);
    const Segment segment = segments[number];
    const SegmentStart start = ids.starts[number];
    const bool by_rows = segment.asks_for_rows;
    const int32_t* const before = by_rows ? ids.rows_before : ids.parts_before;
    const bool starts_request = before[position + 1] != before[position];
    if (by_rows && !starts_request) return;

    const int64_t request = before[position] - (by_rows ? start.rows : start.parts);
    const int64_t key = by_rows ? request : position - start.ids;
    const BodyOffsets offsets(feature.spec, segment.key_count, segment.request_count);
    int32_t* const body = words + segment.body;
    if (feature.spec.has_short_keys) {
      body[key] = int32_t(id.key);
    } else {
      WriteLong(body + 2 * key, id.key);
    }
    if (feature.spec.has_splits && starts_request) {
      body[offsets.lengths + request] = by_rows ? 1 : PartLength(position, number);
    }
    if (feature.spec.has_weights) {
      const float weight = by_rows ? 1.0f : feature.bags.Weight(index - feature.first_index);
      body[offsets.weights + key] = BitCast<int32_t>(weight);
    }
  }

  // Returns the number of ids in the part that starts at a position of this segment.
  KSE_DEVICE int32_t PartLength(uint32_t position, int64_t segment) const {
    const int32_t begun = ids.parts_before[position + 1];
    const auto is_in_part = [&](uint32_t at) { return ids.parts_before[at + 1] == begun; };
    return Bisect(position + 1, ids.starts[segment + 1].ids, is_in_part) - position;
  }
};

// Writes the bags that pool the answers. It has a thread for each id, then one for each split.
struct WriteAnswers : KernelBase {
  GroupedIds ids;
  const Segment* segments;

  KSE_DEVICE void operator()(int64_t thread) const {
    if (thread < ids.id_count) {
      WriteId(thread);
    } else {
      WriteSplit(thread - ids.id_count);
    }
  }

  // Writes the number of the request that an id is in, unless an earlier id stands for its part.
  KSE_DEVICE void WriteId(int64_t index) const {
    const LocatedId id = ids.located[index];
    const Feature& feature = ids.features[id.feature];
    const int64_t number = ids.SegmentOf(id.owner, id.feature);
    const Segment segment = segments[number];
    const SegmentStart start = ids.starts[number];
    if (segment.asks_for_rows) {
      const int32_t first = ids.positions[ids.first_occurrences.IndexIn(feature, id.slot)];
      const int64_t i = index - feature.first_index;
      feature.answers.ids[i] = segment.first_request + (ids.rows_before[first] - start.rows);
      if (feature.bags.weights) feature.answers.weights[i] = feature.bags.weights[i];
    } else if (ids.answers_before[index + 1] != ids.answers_before[index]) {
      const int32_t position = ids.positions[index];
      const int64_t i = ids.answers_before[index] - ids.answers_before[feature.first_index];
      feature.answers.ids[i] = segment.first_request + (ids.parts_before[position] - start.parts);
      if (feature.bags.weights) feature.answers.weights[i] = 1;
    }
  }

  // Writes one of the splits of all features' answers.
  KSE_DEVICE void WriteSplit(int64_t split) const {
    const auto has_begun = [&](uint32_t at) { return ids.features[at].first_split <= split; };
    const uint32_t number = Bisect(1, ids.feature_count, has_begun) - 1;
    const Feature& feature = ids.features[number];
    const int64_t bag = split - feature.first_split;
    const int64_t begin = feature.bags.Begin(bag);
    const int32_t* const before = ids.answers_before + feature.first_index;
    const bool by_rows = segments[ids.SegmentOf(0, number)].asks_for_rows;
    feature.answers.splits[bag] = by_rows ? begin : before[begin] - before[0];
  }
};

// Returns the words that the messages take if every id is a request of its own.
inline int64_t MostWords(const FeatureList& list) {
  int64_t words = list.ranks * kBadIdWords;
  for (const Feature& feature : list.features) {
    const int64_t count = feature.bags.id_count;
    words += list.ranks * HeaderWords(feature.spec) + BodyOffsets(feature.spec, count, count).end;
  }
  return words;
}

// Does the work of kse_route. It waits twice: for the counts, and for the messages.
inline void Route(Queue& queue, const FeatureList& list, const int64_t* bad_id,
                  const kse_routed& routed) {
  const int64_t segment_count = list.ranks * list.features.size();
  const GroupedIds ids = GroupByOwner(queue, list);
  Segment* const segments = queue.Take<Segment>(segment_count);
  int32_t* const words = queue.Take<int32_t>(MostWords(list));
  // The rest takes no scratch memory, and needs the device's counts.
  if (queue.is_measuring()) return;

  std::vector<SegmentStart> starts(segment_count + 1);
  queue.CopyAndWait(starts.data(), ids.starts, starts.size() * sizeof(SegmentStart));
  std::vector<Segment> chosen = ChooseRequests(list, ids, starts);
  const int64_t word_count = LayOutMessages(list, ids, chosen, routed);
  queue.Copy(segments, chosen.data(), segment_count * sizeof(Segment));
  queue.Run(WriteHeaders{{segment_count}, ids, segments, words, bad_id[0], bad_id[1]});
  queue.Run(WriteBodies{{list.id_count}, ids, segments, words});
  queue.Run(WriteAnswers{{list.id_count + list.split_count}, ids, segments});
  // `chosen` lasts until this wait, as its copy needs.
  queue.CopyAndWait(routed.words, words, word_count * sizeof(int32_t));
}

}  // namespace kse::cuda
