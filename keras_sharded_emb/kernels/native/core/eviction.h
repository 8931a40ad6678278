// Choosing rows to evict among those that the ranks propose, and closing the gaps that they leave.
#pragma once

#include "scored.h"

namespace kse {

// One of a table's lowest rows. The position of `row` is its address, or the rank that has it.
struct Proposal {
  int64_t table;
  Scored row;
};

// Which of one rank's proposals are taken, and whether no rank can have a row that should go first.
struct Choice {
  std::vector<int64_t> taken;  // Positions among that rank's proposals.
  bool is_final = true;
};

// Takes the counts[t] lowest proposals for each table t, of which each rank was asked for
// lengths[t]. A proposal's position is its rank.
inline Choice Choose(const Proposal* proposals, int64_t proposal_count,
                     const std::vector<int64_t>& counts, const std::vector<int64_t>& lengths,
                     int64_t rank) {
  std::vector<std::vector<Scored>> by_table(counts.size());
  for (size_t table = 0; table < counts.size(); ++table) {
    by_table[table].reserve(std::min(2 * counts[table], proposal_count));
  }
  for (int64_t i = 0; i < proposal_count; ++i) {
    by_table[proposals[i].table].push_back(proposals[i].row);
  }
  Choice choice;
  std::vector<Scored> highest_taken(counts.size());
  for (size_t table = 0; table < counts.size(); ++table) {
    std::vector<Scored>& rows = by_table[table];
    const size_t count = std::min<size_t>(counts[table], rows.size());
    if (!count) continue;
    highest_taken[table] = SelectNth(&rows, count - 1);
    std::vector<int64_t> taken_by_rank;
    for (size_t i = 0; i < count; ++i) {
      const size_t owner = rows[i].position;
      if (owner >= taken_by_rank.size()) taken_by_rank.resize(owner + 1);
      if (++taken_by_rank[owner] == lengths[table] && lengths[table] < counts[table]) {
        choice.is_final = false;
      }
    }
  }
  choice.taken.resize(proposal_count);
  int64_t taken = 0;
  for (int64_t i = 0, own = 0; i < proposal_count; ++i) {
    const auto& [table, row] = proposals[i];
    if (row.position != rank) continue;
    choice.taken[taken] = own++;
    taken += counts[table] && !(highest_taken[table] < row);
  }
  choice.taken.resize(taken);
  return choice;
}

// The row at moved_from[i] is to fill the hole at holes[i].
struct Moves {
  std::vector<int64_t> holes, moved_from;
};

// Returns the moves that leave no gaps, when distinct `addresses` go from a table of `size` rows.
inline Moves PlanMoves(int64_t size, const int64_t* addresses, int64_t count) {
  const int64_t new_size = size - count;
  Moves moves;
  moves.holes.reserve(count);
  moves.moved_from.reserve(count);
  std::vector<char> is_removed(count);
  for (int64_t i = 0; i < count; ++i) {
    if (addresses[i] < new_size) {
      moves.holes.push_back(addresses[i]);
    } else {
      is_removed[addresses[i] - new_size] = true;
    }
  }
  for (int64_t i = 0; i < count; ++i) {
    if (!is_removed[i]) moves.moved_from.push_back(new_size + i);
  }
  return moves;
}

// Makes the moves in one column of numbers, whose rows have `row_bytes` bytes.
inline void MoveRows(const Moves& moves, char* column, int64_t row_bytes) {
  const size_t count = moves.holes.size();
  const auto move_all = [&](int64_t bytes) __attribute__((always_inline)) {
    for (size_t i = 0; i < count; ++i) {
      PrefetchRow<0, 3>(column + moves.holes[std::min(i + 16, count - 1)] * bytes, bytes);
      std::memcpy(column + moves.holes[i] * bytes, column + moves.moved_from[i] * bytes, bytes);
    }
  };
  // A known size spares the call that would cost more than the copy.
  if (row_bytes == sizeof(int64_t)) return move_all(sizeof(int64_t));
  move_all(row_bytes);
}

// Fills the bytes from `begin` to `end` with repeats of one value's bytes.
inline void FillWith(const std::string& value, char* begin, char* end) {
  if (begin == end) return;
  std::memcpy(begin, value.data(), value.size());
  for (int64_t done = value.size(); done < end - begin; done *= 2) {
    std::memcpy(begin + done, begin, std::min(done, end - begin - done));
  }
}

}  // namespace kse
