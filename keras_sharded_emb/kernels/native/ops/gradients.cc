// Ops that merge table gradients and apply them.
#include "../core/update.h"
#include "support.h"

namespace kse {

// An op whose features, each with a gradient, belong to the tables that `table_of` names.
class GradientKernel : public Kernel {
 public:
  explicit GradientKernel(tf::OpKernelConstruction* construction)
      : Kernel(construction), table_of_(Attribute<Integers>(construction, "table_of")),
        widths_(Attribute<Integers>(construction, "widths")) {}

 protected:
  Status ReadGradients(tf::OpKernelContext* context, std::vector<TableGradient>* tables) const {
    std::vector<Bags> bags;
    TF_RETURN_IF_ERROR(ReadBags(context, &bags));
    tf::OpInputList gradients;
    TF_RETURN_IF_ERROR(context->input_list("gradients", &gradients));
    for (int64_t width : widths_) tables->push_back({{}, width});
    for (size_t i = 0; i < bags.size(); ++i) {
      TableGradient& table = tables->at(table_of_.at(i));
      TF_RETURN_IF_ERROR(Require(gradients[i].NumElements() == bags[i].bag_count * table.width,
                                 "Expected one gradient for each bag."));
      table.contributions.push_back({bags[i], Data<float>(gradients[i])});
    }
    return absl::OkStatus();
  }

 private:
  const Integers table_of_, widths_;
};

#define KSE_GRADIENTS \
  KSE_BAGS.Input("gradients: features * float").Attr("table_of: list(int)").Attr("widths: list(int)")

REGISTER_OP("KseMerge").KSE_GRADIENTS.Attr("tables: int >= 1").Output("addresses: tables * int64")
    .Output("sums: tables * float").KSE_UNKNOWN_SHAPES;

class MergeOp : public GradientKernel {
  using GradientKernel::GradientKernel;
  Status Run(tf::OpKernelContext* context) override {
    std::vector<TableGradient> tables;
    TF_RETURN_IF_ERROR(ReadGradients(context, &tables));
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
      TF_RETURN_IF_ERROR(Allocate(context, table_count + i, {counts[i], tables[i].width}, &sums[i]));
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

// For each table, `variables` has the shards of its rows and then those of each slot.
REGISTER_OP("KseUpdate").Input("settings: float").KSE_VARIABLES.KSE_GRADIENTS
    .Attr("rules: list(int)").Attr("shard_counts: list(int)").KSE_UNKNOWN_SHAPES;

class UpdateOp : public GradientKernel {
 public:
  explicit UpdateOp(tf::OpKernelConstruction* construction)
      : GradientKernel(construction), rules_(Attribute<Integers>(construction, "rules")),
        shard_counts_(Attribute<Integers>(construction, "shard_counts")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    std::vector<TableGradient> tables;
    TF_RETURN_IF_ERROR(ReadGradients(context, &tables));
    const tf::Tensor& settings = context->input(0);
    TF_RETURN_IF_ERROR(Require(settings.TotalBytes() == tables.size() * sizeof(Settings),
                               "Expected settings for each table."));
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    std::vector<UpdateJob> jobs(tables.size());
    for (size_t i = 0; i < jobs.size(); ++i) {
      UpdateJob& job = jobs[i];
      TF_RETURN_IF_ERROR(Require(rules_.at(i) >= 0 && rules_[i] < kRuleCount, "Unknown rule."));
      job.rule = static_cast<Rule>(rules_[i]);
      job.settings = Data<Settings>(settings)[i];
      TF_RETURN_IF_ERROR(variables.NextRows(shard_counts_.at(i), tables[i].width, &job.rows));
      const int64_t slot_width = job.rule == kRowWiseAdagrad ? 1 : tables[i].width;
      for (int slot = 0; slot < kSlotCounts[job.rule]; ++slot) {
        TF_RETURN_IF_ERROR(variables.NextRows(shard_counts_[i], slot_width, &job.slots[slot]));
      }
    }
    return Require(Update(jobs, tables, Threads(context)),
                   "A gradient names a row that this rank does not hold.");
  }
  const Integers rules_, shard_counts_;
};
REGISTER_KERNEL_BUILDER(Name("KseUpdate").Device(tf::DEVICE_CPU), UpdateOp);

}  // namespace kse
