// Ops that admit, count and evict the keys of dynamic tables. Most take all tables of a step.
// `KeyKernels` in kernels/keys.py describes their inputs and results.
#include "../core/admission.h"
#include "../core/eviction.h"
#include "../core/ranking.h"
#include "variables.h"

namespace kse {

// Sets one of an op's outputs to a vector of int64.
inline Status SetIntegers(tf::OpKernelContext* context, int output, const Integers& values) {
  int64_t* data;
  TF_RETURN_IF_ERROR(Allocate(context, output, {int64_t(values.size())}, &data));
  std::copy(values.begin(), values.end(), data);
  return absl::OkStatus();
}

// Fails unless all of a tensor's int64 values are at least `least` and below `limit`.
inline Status RequireAddresses(const tf::Tensor& addresses, int64_t least, int64_t limit) {
  const int64_t* const begin = Data<int64_t>(addresses);
  const auto is_outside = [&](int64_t address) { return (address < least) | (address >= limit); };
  return Require(!std::count_if(begin, begin + addresses.NumElements(), is_outside), kBeyondTable);
}

// Grows a column of numbers to at least `rows` rows. The new ones repeat the bytes of `fill`.
inline void GrowFilled(tf::Tensor* column, int64_t rows, const std::string& fill) {
  const size_t before = BytesOf(*column);
  GrowRows(column, rows);
  FillWith(fill, Data<char>(*column) + before, Data<char>(*column) + BytesOf(*column));
}

// Takes the op's next variable as a column of int64, with zeros for any of `size` rows it lacks.
inline Status TakeIntegerColumn(Variables* variables, int64_t size, tf::Tensor** column) {
  TF_RETURN_IF_ERROR(variables->Next(tf::DT_INT64, 2, column));
  GrowFilled(*column, size, std::string(sizeof(int64_t), 0));
  return absl::OkStatus();
}

// Takes the op's next variable as a table's changed bits.
inline Status TakeChangedBits(Variables* variables, ChangedBits* bits) {
  tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(variables->Next(tf::DT_UINT8, 1, &tensor));
  *bits = {Data<uint8_t>(*tensor), tensor->NumElements()};
  return absl::OkStatus();
}

// The variables of an `EvictionRanking`: the tree's holder, the table's size, and three columns.
struct Ranking {
  tf::Tensor *holder = nullptr, *size, *columns[3];

  // Takes the op's next five variables, which must be locked for writing.
  Status Take(Variables* variables) {
    TF_RETURN_IF_ERROR(variables->NextHolder(&holder));
    TF_RETURN_IF_ERROR(variables->Next(tf::DT_INT64, 0, &size));
    for (tf::Tensor*& column : columns) {
      TF_RETURN_IF_ERROR(TakeIntegerColumn(variables, *Data<int64_t>(*size), &column));
    }
    return absl::OkStatus();
  }

  MinimumTree& tree() const { return HeldOrNew<MinimumTree>(holder); }

  Scores scores() const {
    return {Data<int64_t>(*columns[0]), Data<int64_t>(*columns[1]), Data<int64_t>(*columns[2]),
            *Data<int64_t>(*size)};
  }

  // Updates the tree, if the table has one, after the rows at `addresses` have changed.
  void Refresh(Integers addresses) const {
    if (!holder) return;
    if (scores().size) return tree().Refresh(scores(), std::move(addresses));
    tree() = MinimumTree();
  }
};

// For each table, `variables` has its KeyIndex, that of its candidates, and their counts.
REGISTER_OP("KseAdmit")
    .Input("keys: tables * int64")
    .Attr("tables: int >= 1")
    .KSE_VARIABLES.Attr("admit_after: list(int)")
    .Output("due: tables * int64")
    .Output("due_positions: tables * int64")
    .Output("carried: tables * int64")
    .Output("unknown: tables * int64")
    .Output("changes: tables * int64")
    .KSE_UNKNOWN_SHAPES;

class AdmitOp : public Kernel {
 public:
  explicit AdmitOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), admit_after_(Attribute<Integers>(construction, "admit_after")) {}

 private:
  struct Table {
    KeyIndex index, candidates;
    tf::Tensor* counts;
    Admission admission;
  };

  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/false));
    std::vector<Table> tables(admit_after_.size());
    TF_RETURN_IF_ERROR(Require(num_outputs() == 5 * tables.size(), "Expected each table's keys."));
    for (Table& table : tables) {
      TF_RETURN_IF_ERROR(table.index.Take(&variables));
      TF_RETURN_IF_ERROR(table.candidates.Take(&variables));
      TF_RETURN_IF_ERROR(variables.Next(tf::DT_INT64, 2, &table.counts));
    }
    Threads(context)(tables.size(), [&](int64_t i) {
      Table& table = tables[i];
      const Candidates candidates = {table.candidates.index(), Data<int64_t>(*table.counts),
                                     table.counts->NumElements()};
      const tf::Tensor& keys = context->input(i);
      table.admission = Admit(table.index.index(), candidates, admit_after_[i],
                              Data<int64_t>(keys), keys.NumElements());
    });
    int output = 0;
    for (const auto field : {&Admission::due, &Admission::due_positions, &Admission::carried,
                             &Admission::unknown, &Admission::changes}) {
      for (const Table& table : tables) {
        TF_RETURN_IF_ERROR(SetIntegers(context, output++, table.admission.*field));
      }
    }
    return absl::OkStatus();
  }

  const Integers admit_after_;
};
REGISTER_KERNEL_BUILDER(Name("KseAdmit").Device(tf::DEVICE_CPU), AdmitOp);

// For each table, `variables` has its size, clock, counts, last steps and changed bits; and with
// `has_ranking`, its Ranking.
REGISTER_OP("KseCountKeys")
    .Input("seen: tables * int64")
    .Input("adjusted: tables * int64")
    .Input("adjustments: tables * int64")
    .Attr("tables: int >= 1")
    .KSE_VARIABLES.Attr("has_ranking: list(bool)")
    .KSE_UNKNOWN_SHAPES;

class CountKeysOp : public Kernel {
 public:
  explicit CountKeysOp(tf::OpKernelConstruction* construction)
      : Kernel(construction),
        has_ranking_(Attribute<std::vector<bool>>(construction, "has_ranking")) {}

 private:
  struct Table {
    const tf::Tensor *seen, *adjusted, *adjustments;
    tf::Tensor *size, *clock, *counts, *last_steps;
    ChangedBits changed;
    Ranking ranking;
  };

  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    const int count = has_ranking_.size();
    std::vector<Table> tables(count);
    for (int i = 0; i < count; ++i) {
      Table& table = tables[i];
      table.seen = &context->input(i);
      table.adjusted = &context->input(count + i);
      table.adjustments = &context->input(2 * count + i);
      TF_RETURN_IF_ERROR(Take(&variables, &table));
      if (has_ranking_[i]) TF_RETURN_IF_ERROR(table.ranking.Take(&variables));
    }
    Threads(context)(count, [&](int64_t i) { Count(tables[i]); });
    return absl::OkStatus();
  }

  // Takes a table's variables but its ranking, and checks its inputs against them.
  static Status Take(Variables* variables, Table* table) {
    TF_RETURN_IF_ERROR(variables->Next(tf::DT_INT64, 0, &table->size));
    TF_RETURN_IF_ERROR(variables->Next(tf::DT_INT64, 0, &table->clock));
    const int64_t size = *Data<int64_t>(*table->size);
    TF_RETURN_IF_ERROR(TakeIntegerColumn(variables, size, &table->counts));
    TF_RETURN_IF_ERROR(TakeIntegerColumn(variables, size, &table->last_steps));
    TF_RETURN_IF_ERROR(TakeChangedBits(variables, &table->changed));
    TF_RETURN_IF_ERROR(RequireAddresses(*table->seen, -1, size));
    TF_RETURN_IF_ERROR(RequireAddresses(*table->adjusted, 0, size));
    return Require(table->adjusted->IsSameSize(*table->adjustments),
                   "Expected an adjustment for each address.");
  }

  static void Count(const Table& table) {
    const Counters counters = {Data<int64_t>(*table.counts), Data<int64_t>(*table.last_steps),
                               table.changed};
    const int64_t step = *Data<int64_t>(*table.clock) + 1;
    Integers addresses = IntegersOf(*table.adjusted);
    const Integers seen = IntegersOf(*table.seen);
    counters.Add(addresses.data(), Data<int64_t>(*table.adjustments), addresses.size(), step);
    counters.Add(seen.data(), nullptr, seen.size(), step);
    addresses.insert(addresses.end(), seen.begin(), seen.end());
    if (!addresses.empty()) table.ranking.Refresh(std::move(addresses));
  }

  const std::vector<bool> has_ranking_;
};
REGISTER_KERNEL_BUILDER(Name("KseCountKeys").Device(tf::DEVICE_CPU), CountKeysOp);

// Updates one table's eviction tree after the rows at `addresses` have changed, come or gone.
REGISTER_OP("KseRerank").Input("addresses: int64").KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class RerankOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    Ranking ranking;
    TF_RETURN_IF_ERROR(ranking.Take(&variables));
    ranking.Refresh(IntegersOf(context->input(0)));
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseRerank").Device(tf::DEVICE_CPU), RerankOp);

// Returns a Proposal for each of the tables' lowest rows. `variables` has each table's Ranking.
REGISTER_OP("KseLowest")
    .Input("counts: int64")
    .KSE_VARIABLES.Output("lowest: int64")
    .KSE_UNKNOWN_SHAPES;

class LowestOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    const Integers counts = IntegersOf(context->input(0));
    std::vector<Ranking> rankings(counts.size());
    for (Ranking& ranking : rankings) TF_RETURN_IF_ERROR(ranking.Take(&variables));
    std::vector<std::vector<Scored>> found(counts.size());
    Threads(context)(counts.size(), [&](int64_t i) {
      if (counts[i] > 0) found[i] = rankings[i].tree().Lowest(rankings[i].scores(), counts[i]);
    });
    int64_t total = 0;
    for (const std::vector<Scored>& rows : found) total += rows.size();
    Proposal* output;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {total, 5}, &output));
    for (size_t table = 0; table < found.size(); ++table) {
      for (const Scored& row : found[table]) *output++ = {int64_t(table), row};
    }
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseLowest").Device(tf::DEVICE_CPU), LowestOp);

// Returns a Choice among all ranks' proposals.
REGISTER_OP("KseChooseEvicted")
    .Input("proposals: int64")
    .Input("counts: int64")
    .Input("lengths: int64")
    .Attr("rank: int")
    .Attr("ranks: int")
    .Output("taken: int64")
    .Output("is_final: bool")
    .KSE_UNKNOWN_SHAPES;

class ChooseEvictedOp : public Kernel {
 public:
  explicit ChooseEvictedOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), rank_(Attribute<int64_t>(construction, "rank")),
        ranks_(Attribute<int64_t>(construction, "ranks")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    const Proposal* const proposals = Data<Proposal>(context->input(0));
    const int64_t count = context->input(0).NumElements() / 5;
    const Integers counts = IntegersOf(context->input(1)), lengths = IntegersOf(context->input(2));
    const auto is_valid = [&](const Proposal& proposal) {
      return uint64_t(proposal.table) < std::min(counts.size(), lengths.size()) &&
             uint64_t(proposal.row.position) < uint64_t(ranks_);
    };
    TF_RETURN_IF_ERROR(Require(std::all_of(proposals, proposals + count, is_valid),
                               "A proposal to evict names no table or no rank."));
    const Choice choice = Choose(proposals, count, counts, lengths, rank_);
    bool* is_final;
    TF_RETURN_IF_ERROR(Allocate(context, 1, {}, &is_final));
    *is_final = choice.is_final;
    return SetIntegers(context, 0, choice.taken);
  }

  const int64_t rank_, ranks_;
};
REGISTER_KERNEL_BUILDER(Name("KseChooseEvicted").Device(tf::DEVICE_CPU), ChooseEvictedOp);

// Returns each table's `Removal` for some Proposals. `variables` has each table's size.
REGISTER_OP("KsePlanRemovals")
    .Input("rows: int64")
    .KSE_VARIABLES.Output("keys: variable_count * int64")
    .Output("addresses: variable_count * int64")
    .Output("holes: variable_count * int64")
    .Output("moved_from: variable_count * int64")
    .KSE_UNKNOWN_SHAPES;

class PlanRemovalsOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/false));
    const Proposal* next = Data<Proposal>(context->input(0));
    const Proposal* const end = next + context->input(0).NumElements() / 5;
    const int tables = num_outputs() / 4;
    for (int table = 0; table < tables; ++table) {
      tf::Tensor* size;
      TF_RETURN_IF_ERROR(variables.Next(tf::DT_INT64, 0, &size));
      const int64_t count =
          std::find_if(next, end, [&](const Proposal& x) { return x.table != table; }) - next;
      int64_t *keys, *addresses;
      TF_RETURN_IF_ERROR(Allocate(context, table, {count}, &keys));
      TF_RETURN_IF_ERROR(Allocate(context, tables + table, {count}, &addresses));
      for (int64_t i = 0; i < count; ++i, ++next) {
        keys[i] = next->row.key;
        addresses[i] = next->row.position;
      }
      const tf::Tensor& removed = *context->mutable_output(tables + table);
      TF_RETURN_IF_ERROR(RequireAddresses(removed, 0, *Data<int64_t>(*size)));
      const Moves moves = PlanMoves(*Data<int64_t>(*size), addresses, count);
      TF_RETURN_IF_ERROR(SetIntegers(context, 2 * tables + table, moves.holes));
      TF_RETURN_IF_ERROR(SetIntegers(context, 3 * tables + table, moves.moved_from));
    }
    return Require(next == end, "The rows to remove are not in the order of their tables.");
  }
};
REGISTER_KERNEL_BUILDER(Name("KsePlanRemovals").Device(tf::DEVICE_CPU), PlanRemovalsOp);

// Carries out the removals. For each table, `variables` has its KeyIndex and changed bits; with
// `has_rows`, its rows; with `has_string_keys`, its strings; as many other columns as `others`
// says; and with `has_ranking`, its Ranking. `fills` has the bytes of each other column's fill.
REGISTER_OP("KseRemoveRows")
    .Input("keys: tables * int64")
    .Input("holes: tables * int64")
    .Input("moved_from: tables * int64")
    .Attr("tables: int >= 1")
    .KSE_VARIABLES.Attr("has_rows: list(bool)")
    .Attr("has_string_keys: list(bool)")
    .Attr("others: list(int)")
    .Attr("fills: list(string)")
    .Attr("has_ranking: list(bool)")
    .KSE_UNKNOWN_SHAPES;

class RemoveRowsOp : public Kernel {
 public:
  explicit RemoveRowsOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), has_rows_(Attribute<std::vector<bool>>(construction, "has_rows")),
        has_string_keys_(Attribute<std::vector<bool>>(construction, "has_string_keys")),
        has_ranking_(Attribute<std::vector<bool>>(construction, "has_ranking")),
        others_(Attribute<Integers>(construction, "others")),
        fills_(Attribute<std::vector<std::string>>(construction, "fills")) {}

 private:
  // A column whose freed rows go back to a fill.
  struct FilledColumn {
    tf::Tensor* values;
    const std::string* fill;
  };

  struct Table {
    const tf::Tensor* keys;
    Moves moves;
    int64_t old_size, new_size;
    KeyIndex index;
    ChangedBits changed;
    tf::Tensor *rows = nullptr, *strings = nullptr;
    std::vector<FilledColumn> counters, slots;
    Ranking ranking;
  };

  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    std::vector<Table> tables;
    const int count = others_.size();
    size_t next_fill = 0;
    for (int i = 0; i < count; ++i) {
      Table table;
      TF_RETURN_IF_ERROR(Take(&variables, i, &next_fill, &table));
      table.keys = &context->input(i);
      if (!table.keys->NumElements()) continue;
      const tf::Tensor &holes = context->input(count + i), &movers = context->input(2 * count + i);
      table.new_size = table.old_size - table.keys->NumElements();
      TF_RETURN_IF_ERROR(Require(table.new_size >= 0 && holes.IsSameSize(movers), kBeyondTable));
      TF_RETURN_IF_ERROR(RequireAddresses(holes, 0, table.new_size));
      TF_RETURN_IF_ERROR(RequireAddresses(movers, table.new_size, table.old_size));
      table.moves = {IntegersOf(holes), IntegersOf(movers)};
      tables.push_back(std::move(table));
    }
    for (const Table& table : tables) table.index.count() = table.new_size;
    // The three parts share nothing that they write.
    constexpr void (*kParts[])(const Table&) = {MoveScores, Reindex, MoveValues};
    Threads(context)(3 * tables.size(), [&](int64_t i) { kParts[i % 3](tables[i / 3]); });
    return absl::OkStatus();
  }

  // Takes the variables of table `number`, and grows any that are short.
  Status Take(Variables* variables, int number, size_t* next_fill, Table* table) const {
    TF_RETURN_IF_ERROR(table->index.Take(variables));
    TF_RETURN_IF_ERROR(TakeChangedBits(variables, &table->changed));
    table->old_size = table->index.count();
    if (has_rows_.at(number)) {
      TF_RETURN_IF_ERROR(variables->Next(tf::DT_INVALID, 2, &table->rows));
      TF_RETURN_IF_ERROR(Require(table->old_size <= table->rows->dim_size(0), kBeyondTable));
    }
    if (has_string_keys_.at(number)) {
      TF_RETURN_IF_ERROR(variables->Next(tf::DT_STRING, 2, &table->strings));
      GrowRows(table->strings, table->old_size);
    }
    for (int64_t other = 0; other < others_[number]; ++other) {
      FilledColumn column = {nullptr, &fills_.at((*next_fill)++)};
      TF_RETURN_IF_ERROR(variables->Next(tf::DT_INVALID, 2, &column.values));
      const tf::DataType type = column.values->dtype();
      TF_RETURN_IF_ERROR(Require(column.fill->size() == tf::DataTypeSize(type),
                                 "A column's fill has the wrong type."));
      GrowFilled(column.values, table->old_size, *column.fill);
      (type == tf::DT_INT64 ? table->counters : table->slots).push_back(column);
    }
    return has_ranking_.at(number) ? table->ranking.Take(variables) : absl::OkStatus();
  }

  static void Move(const Table& table, const tf::Tensor& column) {
    MoveRows(table.moves, Data<char>(column), RowBytes(column));
  }

  static void MoveAndFill(const Table& table, const std::vector<FilledColumn>& columns) {
    for (const auto& [values, fill] : columns) {
      Move(table, *values);
      FillWith(*fill, Data<char>(*values) + table.new_size * RowBytes(*values),
               Data<char>(*values) + table.old_size * RowBytes(*values));
    }
  }

  // Moves the keys and their counters, and updates the tree and the changed bits.
  static void MoveScores(const Table& table) {
    Move(table, *table.index.keys);
    MoveAndFill(table, table.counters);
    Integers changed = table.moves.holes;
    for (int64_t freed = table.new_size; freed < table.old_size; ++freed) changed.push_back(freed);
    for (const int64_t address : changed) table.changed.Set(address);
    table.ranking.Refresh(std::move(changed));
  }

  // Updates the index. The keys that move can still be read at their old addresses.
  static void Reindex(const Table& table) {
    Integers moved_keys = table.moves.moved_from;
    const int64_t* const by_address = Data<int64_t>(*table.index.keys);
    for (int64_t& address : moved_keys) address = by_address[address];
    Index& index = HeldOrNew<Index>(table.index.holder);
    index.Redirect(moved_keys.data(), moved_keys.size(), table.moves.holes.data());
    index.Erase(Data<int64_t>(*table.keys), table.keys->NumElements());
    if (!table.new_size) index = Index();
  }

  // Moves the rows, the optimizer's state and the string keys.
  static void MoveValues(const Table& table) {
    if (table.rows) Move(table, *table.rows);
    MoveAndFill(table, table.slots);
    if (!table.strings) return;
    tf::tstring* const strings = Data<tf::tstring>(*table.strings);
    const auto& [holes, moved_from] = table.moves;
    for (size_t i = 0; i < holes.size(); ++i) {
      __builtin_prefetch(strings + holes[std::min(i + 16, holes.size() - 1)]);
      strings[holes[i]] = std::move(strings[moved_from[i]]);
    }
    for (int64_t freed = table.new_size; freed < table.old_size; ++freed) {
      strings[freed] = tf::tstring();
    }
  }

  const std::vector<bool> has_rows_, has_string_keys_, has_ranking_;
  const Integers others_;
  const std::vector<std::string> fills_;
};
REGISTER_KERNEL_BUILDER(Name("KseRemoveRows").Device(tf::DEVICE_CPU), RemoveRowsOp);

}  // namespace kse
