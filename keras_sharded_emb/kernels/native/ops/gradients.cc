// Ops that merge table gradients, pack those of replicated tables, and apply them.
#include "../core/replicas.h"
#include "../core/update.h"
#include "matrices.h"
#include "packed.h"
#include "sources.h"

namespace kse {

// The base of ops whose features, each with a gradient, belong to the tables that `table_of` names.
//
// If a feature's number in `packed_indices` is -1, its gradient is in the next of `gradients`, from
// the next of `columns` on. Otherwise it is still in a message, and that number counts through the
// features of all messages.
class GradientKernel : public Kernel {
 public:
  explicit GradientKernel(tf::OpKernelConstruction* construction)
      : Kernel(construction), table_of_(Attribute<Integers>(construction, "table_of")),
        widths_(Attribute<Integers>(construction, "widths")),
        packed_indices_(Attribute<Integers>(construction, "packed_indices")),
        packed_widths_(Attribute<Integers>(construction, "packed_widths")),
        columns_(Attribute<Integers>(construction, "columns")),
        rank_(Attribute<int64_t>(construction, "rank")) {}

 protected:
  // Reads the op's inputs as a gradient for each table. Those point into `by_rank`, which must
  // outlive them.
  Status ReadGradients(tf::OpKernelContext* context, RequestsByRank* by_rank,
                       std::vector<TableGradient>* tables) const {
    std::vector<Bags> bags;
    TF_RETURN_IF_ERROR(ReadBags(context, &bags));
    tf::OpInputList gradients, counts, others, own;
    TF_RETURN_IF_ERROR(context->input_list("gradients", &gradients));
    TF_RETURN_IF_ERROR(context->input_list("counts", &counts));
    TF_RETURN_IF_ERROR(context->input_list("others", &others));
    TF_RETURN_IF_ERROR(context->input_list("own", &own));
    std::vector<std::optional<PackedVectors>> messages(counts.size());
    std::vector<std::pair<const PackedVectors*, int64_t>> packed_features;
    for (int i = 0; i < counts.size(); ++i) {
      const size_t first = packed_features.size(), last = first + counts[i].dim_size(0);
      TF_RETURN_IF_ERROR(Require(last <= packed_widths_.size(), "Expected a width each."));
      const Integers widths(packed_widths_.begin() + first, packed_widths_.begin() + last);
      TF_RETURN_IF_ERROR(DescribePacked(counts[i], widths, rank_, &messages[i]));
      TF_RETURN_IF_ERROR(AttachTensors(others[i], own[i], &*messages[i]));
      for (size_t n = 0; n < widths.size(); ++n) packed_features.push_back({&*messages[i], n});
    }

    for (int64_t width : widths_) tables->push_back({{}, width});
    int next = 0;
    for (size_t i = 0; i < bags.size(); ++i) {
      TableGradient& table = tables->at(table_of_.at(i));
      const auto add = [&](const Bags& part, const float* gradient) {
        table.contributions.push_back({part, gradient});
      };
      if (packed_indices_.at(i) >= 0) {
        const auto [packed, feature] = packed_features.at(packed_indices_[i]);
        TF_RETURN_IF_ERROR(
            Require(by_rank->ForEach(bags[i], *packed, feature, add), kUnequalPieces));
        continue;
      }
      Contribution& contribution = table.contributions.emplace_back(Contribution{bags[i]});
      TF_RETURN_IF_ERROR(
          ReadColumns(gradients[next], columns_.at(next), table.width, &contribution));
      ++next;
    }
    return absl::OkStatus();
  }

 private:
  const Integers table_of_, widths_, packed_indices_, packed_widths_, columns_;
  const int64_t rank_;
};

#define KSE_GRADIENTS                       \
  KSE_BAGS.Attr("matrices: int >= 0")       \
      .Input("gradients: matrices * float") \
      .Attr("columns: list(int)")           \
      .Attr("messages: int >= 0")           \
      .Input("counts: messages * int32")    \
      .Input("others: messages * float")    \
      .Input("own: messages * float")       \
      .Attr("table_of: list(int)")          \
      .Attr("widths: list(int)")            \
      .Attr("packed_indices: list(int)")    \
      .Attr("packed_widths: list(int)")     \
      .Attr("rank: int")

// Returns each table's distinct addresses, with their summed gradients.
REGISTER_OP("KseMerge")
    .KSE_GRADIENTS.Attr("tables: int >= 1")
    .Output("addresses: tables * int64")
    .Output("sums: tables * float")
    .KSE_UNKNOWN_SHAPES;

class MergeOp : public GradientKernel {
  using GradientKernel::GradientKernel;
  Status Run(tf::OpKernelContext* context) override {
    std::vector<TableGradient> tables;
    RequestsByRank by_rank;
    TF_RETURN_IF_ERROR(ReadGradients(context, &by_rank, &tables));
    const std::vector<MergeTask> tasks = PlanMerge(tables);
    const Parallel parallel = Threads(context);
    std::vector<Groups> groups(tasks.size());
    parallel(tasks.size(), [&](int64_t i) { groups[i].Build(tables[tasks[i].table], tasks[i]); });

    const size_t table_count = tables.size();
    Integers counts(table_count, 0), offsets;
    for (size_t i = 0; i < tasks.size(); ++i) {
      offsets.push_back(counts[tasks[i].table]);
      counts[tasks[i].table] += groups[i].addresses.size();
    }
    std::vector<int64_t*> addresses(table_count);
    std::vector<float*> sums(table_count);
    for (size_t i = 0; i < table_count; ++i) {
      TF_RETURN_IF_ERROR(Allocate(context, i, {counts[i]}, &addresses[i]));
      TF_RETURN_IF_ERROR(
          Allocate(context, table_count + i, {counts[i], tables[i].width}, &sums[i]));
    }
    parallel(tasks.size(), [&](int64_t i) {
      const int64_t table = tasks[i].table, width = tables[table].width;
      const Integers& found = groups[i].addresses;
      std::copy(found.begin(), found.end(), addresses[table] + offsets[i]);
      WithWidth(width, [&](auto known) {
        groups[i].Sum<known()>(0, found.size(), width, sums[table] + offsets[i] * width);
      });
    });
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseMerge").Device(tf::DEVICE_CPU), MergeOp);

// Returns replicated tables' dense gradients and flags of touched rows, as one vector.
REGISTER_OP("KsePackReplicas")
    .Input("scale: float")
    .KSE_GRADIENTS.Attr("rows: list(int)")
    .Output("flat: float")
    .KSE_UNKNOWN_SHAPES;

class PackReplicasOp : public GradientKernel {
 public:
  explicit PackReplicasOp(tf::OpKernelConstruction* construction)
      : GradientKernel(construction), rows_(Attribute<Integers>(construction, "rows")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    std::vector<TableGradient> tables;
    RequestsByRank by_rank;
    TF_RETURN_IF_ERROR(ReadGradients(context, &by_rank, &tables));
    Integers starts = {0};
    for (size_t i = 0; i < tables.size(); ++i) {
      starts.push_back(starts[i] + rows_.at(i) * (tables[i].width + 1));
    }
    float* flat;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {starts.back()}, &flat));
    const float scale = context->input(0).scalar<float>()();
    std::atomic<bool> in_range{true};
    Threads(context)(tables.size(), [&](int64_t i) {
      if (!PackReplica(tables[i], rows_[i], scale, flat + starts[i])) in_range = false;
    });
    return Require(in_range, kBeyondTable);
  }
  const Integers rows_;
};
REGISTER_KERNEL_BUILDER(Name("KsePackReplicas").Device(tf::DEVICE_CPU), PackReplicasOp);

// Returns each table's addresses, with -1 for untouched rows, and its sums, from KsePackReplicas's
// vector. The sums are views of `flat`, which lack the alignment that TensorFlow's own ops demand.
REGISTER_OP("KseUnpackReplicas")
    .Input("flat: float")
    .Attr("rows: list(int)")
    .Attr("widths: list(int)")
    .Attr("tables: int >= 1")
    .Output("addresses: tables * int64")
    .Output("sums: tables * float")
    .KSE_UNKNOWN_SHAPES;

class UnpackReplicasOp : public Kernel {
 public:
  explicit UnpackReplicasOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), rows_(Attribute<Integers>(construction, "rows")),
        widths_(Attribute<Integers>(construction, "widths")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    const tf::Tensor& flat = context->input(0);
    int64_t start = 0;
    for (size_t i = 0; i < rows_.size(); ++i) {
      const int64_t rows = rows_[i], width = widths_.at(i), end = start + rows * (width + 1);
      TF_RETURN_IF_ERROR(Require(flat.dims() == 1 && end <= flat.NumElements(),
                                 "Expected a gradient for every row."));
      int64_t* addresses;
      TF_RETURN_IF_ERROR(Allocate(context, i, {rows}, &addresses));
      FindTouched(Data<float>(flat) + start, rows, width, addresses);
      tf::Tensor sums;
      TF_RETURN_IF_ERROR(
          sums.BitcastFrom(flat.Slice(start, start + rows * width), tf::DT_FLOAT, {rows, width}));
      context->set_output(rows_.size() + i, sums);
      start = end;
    }
    return absl::OkStatus();
  }
  const Integers rows_, widths_;
};
REGISTER_KERNEL_BUILDER(Name("KseUnpackReplicas").Device(tf::DEVICE_CPU), UnpackReplicasOp);

// Merges each table's gradients and applies its rule. Returns the table and the address of each row
// that has become non-finite.
//
// For each table, `variables` has the shards of its rows and those of each slot, or else, where its
// shard count is 0, a table on disk. Then come its changed bits, the ids of rows in 16 bits, and
// what a LagSpec takes if the table is among `lagging`. `lags` has the numbers of those.
//
// `details` has, table after table, the ids of its slots on disk and the numbers of its RowIds.
REGISTER_OP("KseUpdate")
    .Input("settings: float")
    .Input("step: int64")
    .Input("lags: double")
    .KSE_VARIABLES.KSE_GRADIENTS.Attr("rules: list(int)")
    .Attr("shard_counts: list(int)")
    .Attr("details: list(int)")
    .Attr("lagging: list(int)")
    .Output("non_finite: int64")
    .KSE_UNKNOWN_SHAPES;

class UpdateOp : public GradientKernel {
 public:
  explicit UpdateOp(tf::OpKernelConstruction* construction)
      : GradientKernel(construction), rules_(Attribute<Integers>(construction, "rules")),
        shard_counts_(Attribute<Integers>(construction, "shard_counts")),
        details_(Attribute<Integers>(construction, "details")),
        lagging_(Attribute<Integers>(construction, "lagging")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    std::vector<TableGradient> tables;
    RequestsByRank by_rank;
    TF_RETURN_IF_ERROR(ReadGradients(context, &by_rank, &tables));
    const tf::Tensor& settings = context->input(0);
    TF_RETURN_IF_ERROR(Require(BytesOf(settings) == tables.size() * sizeof(Settings),
                               "Expected settings for each table."));
    std::vector<std::optional<LagSpec>> lags(tables.size());
    TF_RETURN_IF_ERROR(ReadLags(context->input(2), &lags));
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    DiskLoads loads(Load::kUpdate);
    std::vector<UpdateJob> jobs(tables.size());
    std::vector<DiskAccess> disks(tables.size());
    std::vector<Integers> slot_ids(tables.size());
    auto detail = details_.begin();
    for (size_t i = 0; i < jobs.size(); ++i) {
      UpdateJob& job = jobs[i];
      TF_RETURN_IF_ERROR(Require(rules_.at(i) >= 0 && rules_[i] < kRuleCount, "Unknown rule."));
      job.rule = static_cast<Rule>(rules_[i]);
      job.settings = Data<Settings>(settings)[i];
      if (shard_counts_.at(i)) {
        TF_RETURN_IF_ERROR(TakeColumns(&variables, shard_counts_[i], tables[i].width, &job));
      } else {
        TF_RETURN_IF_ERROR(disks[i].Take(&variables));
        for (const Contribution& each : tables[i].contributions) loads.Add(disks[i], each.bags);
        slot_ids[i].assign(detail, detail + SlotCount(job.rule));
        detail += SlotCount(job.rule);
        job.rows.format = disks[i].held->format;
      }
      tf::Tensor* changed_bits;
      TF_RETURN_IF_ERROR(variables.Next(tf::DT_UINT8, 1, &changed_bits));
      job.changed_bits = Data<uint8_t>(*changed_bits);
      job.changed_bytes = changed_bits->NumElements();
      if (job.rows.format != kFloat32) {
        const uint64_t step = context->input(1).scalar<int64_t>()();
        TF_RETURN_IF_ERROR(TakeRounding(&variables, RowIdsSpec::Read(&detail), step, &job));
      }
      if (!lags[i]) continue;
      TF_RETURN_IF_ERROR(
          lags[i]->Take(&variables, shard_counts_[i], tables[i].width, &job.lag.emplace()));
    }
    TF_RETURN_IF_ERROR(loads.Run(Threads(context)));
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (!disks[i].held) continue;
      TF_RETURN_IF_ERROR(UseCache(disks[i], slot_ids[i], &jobs[i]));
      if (lags[i]) TF_RETURN_IF_ERROR(disks[i].FindCached(*lags[i], &*jobs[i].lag));
    }
    std::vector<NonFiniteRow> non_finite;
    TF_RETURN_IF_ERROR(Require(Update(jobs, tables, Threads(context), &non_finite),
                               "A gradient names a row that this rank does not hold."));
    NonFiniteRow* output;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {static_cast<int64_t>(non_finite.size()), 2}, &output));
    std::copy(non_finite.begin(), non_finite.end(), output);
    return absl::OkStatus();
  }

  // Sets the LagSpec of each table among `lagging`.
  Status ReadLags(const tf::Tensor& numbers, std::vector<std::optional<LagSpec>>* lags) const {
    TF_RETURN_IF_ERROR(Require(size_t(numbers.NumElements()) == lagging_.size() * LagSpec::kNumbers,
                               "Expected the numbers of each lag."));
    for (size_t i = 0; i < lagging_.size(); ++i) {
      lags->at(lagging_[i]) = LagSpec::Of(Data<double>(numbers) + i * LagSpec::kNumbers);
    }
    return absl::OkStatus();
  }

  // Gives the job what fixes the rounding of its rows to 16 bits, from the op's next variables.
  static Status TakeRounding(Variables* variables, const RowIdsSpec& ids, uint64_t step,
                             UpdateJob* job) {
    uint64_t seed;
    int64_t limit = INT64_MAX;
    TF_RETURN_IF_ERROR(ids.Take(variables, &job->ids, &seed, &limit));
    job->noise = {seed, step};
    job->catch_up_noise = {seed, -step};
    job->rows.limit = std::min(job->rows.limit, limit);
    return absl::OkStatus();
  }

  // Gives the job the op's next variables, as the rows and slots of a table in memory.
  static Status TakeColumns(Variables* variables, int64_t shards, int64_t width, UpdateJob* job) {
    TF_RETURN_IF_ERROR(variables->NextRows(shards, width, &job->rows));
    for (int slot = 0; slot < SlotCount(job->rule); ++slot) {
      Rows& rows = job->slots[slot];
      TF_RETURN_IF_ERROR(
          variables->NextRows(shards, job->rule == kRowWiseAdagrad ? 1 : width, &rows));
      TF_RETURN_IF_ERROR(Require(rows.format == kFloat32, "Expected state in float32."));
    }
    return absl::OkStatus();
  }

  // Gives the job the cache's columns, as the rows and slots of a table on disk whose rows are
  // loaded.
  static Status UseCache(const DiskAccess& disk, const Integers& slot_ids, UpdateJob* job) {
    DiskTable* const table = &disk.held->table;
    job->rows = table->Column(0);
    for (size_t slot = 0; slot < slot_ids.size(); ++slot) {
      TF_RETURN_IF_ERROR(disk.FindCached(slot_ids[slot], &job->slots[slot]));
    }
    job->address_limit = disk.origin.limit;
    job->find_cache_rows = [table](auto... arguments) { table->Change(arguments...); };
    return absl::OkStatus();
  }

  const Integers rules_, shard_counts_, details_, lagging_;
};
REGISTER_KERNEL_BUILDER(Name("KseUpdate").Device(tf::DEVICE_CPU), UpdateOp);

}  // namespace kse
