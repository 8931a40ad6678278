// Ops that pool rows on one rank, their transpose, and the check of ids.
#include "../core/pool.h"
#include "matrices.h"
#include "sources.h"

namespace kse {

// Returns a float32 matrix as the Rows of one shard.
inline Rows RowsOf(const tf::Tensor& matrix) {
  return {{Data<float>(matrix)}, matrix.dim_size(1), matrix.dim_size(0)};
}

// Points the link with this `index`, whose holder is in `variables`, to a lag with these `numbers`
// and `linked` variables; see LagSpec. Without numbers, it points to none.
REGISTER_OP("KseLink")
    .Input("numbers: double")
    .Input("index: int64")
    .KSE_VARIABLES.Attr("linked_count: int >= 0")
    .Input("linked: linked_count * resource")
    .KSE_UNKNOWN_SHAPES;

class LinkOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    const tf::Tensor& numbers = context->input(0);
    const int64_t index = context->input(1).scalar<int64_t>()();
    Variables variables;
    tf::Tensor* holder;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    TF_RETURN_IF_ERROR(variables.NextHolder(&holder));
    if (!numbers.NumElements()) {
      Links::OfProcess().Set(index, {});
      *holder = tf::Tensor(tf::DT_UINT8, tf::TensorShape({0}));
      return absl::OkStatus();
    }
    TF_RETURN_IF_ERROR(Require(numbers.NumElements() == LagSpec::kNumbers, "Expected a lag."));
    const auto link = std::make_shared<LinkedLag>();
    link->spec = LagSpec::Of(Data<double>(numbers));
    tf::OpInputList handles;
    TF_RETURN_IF_ERROR(context->input_list("linked", &handles));
    for (const tf::Tensor& handle : handles) {
      TF_RETURN_IF_ERROR(FindVariable(context, handle, &link->variables.emplace_back()));
    }
    Hold(holder, link);
    Links::OfProcess().Set(index, link);
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseLink").Device(tf::DEVICE_CPU), LinkOp);

// Returns the weighted sum of each bag's rows, which are in variables or on disk.
REGISTER_OP("KsePool")
    .KSE_VARIABLES.KSE_BAGS.Attr("shard_counts: list(int)")
    .Attr("links: list(int)")
    .Attr("widths: list(int)")
    .KSE_MATRICES.KSE_UNKNOWN_SHAPES;

class PoolOp : public Kernel {
 public:
  explicit PoolOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), shard_counts_(Attribute<Integers>(construction, "shard_counts")),
        widths_(Attribute<Integers>(construction, "widths")),
        links_(Attribute<Integers>(construction, "links")), matrices_(construction) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    Sources sources;
    TF_RETURN_IF_ERROR(sources.Open(context, shard_counts_, widths_, links_));
    std::vector<OutputColumns> outputs;
    TF_RETURN_IF_ERROR(matrices_.Make(context, sources.bags, widths_, &outputs));
    std::vector<PoolJob> jobs;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const auto [first, gap] = outputs[i];
      jobs.push_back({sources.rows.at(i), sources.bags[i], first, sources.LagOf(i), gap});
    }
    return Require(Pool(jobs, Threads(context)), kBeyondTable);
  }
  const Integers shard_counts_, widths_, links_;
  const OutputMatrices matrices_;
};
REGISTER_KERNEL_BUILDER(Name("KsePool").Device(tf::DEVICE_CPU), PoolOp);

// Returns the weighted sum of each bag's rows, which are in the tensors `sources`.
REGISTER_OP("KseCombine")
    .Input("sources: features * float")
    .KSE_BAGS.Output("sums: features * float")
    .KSE_UNKNOWN_SHAPES;

class CombineOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    std::vector<Bags> bags;
    TF_RETURN_IF_ERROR(ReadBags(context, &bags));
    std::vector<PoolJob> jobs;
    for (int i = 0; i < num_outputs(); ++i) {
      TF_RETURN_IF_ERROR(Require(context->input(i).dims() == 2, "Expected a matrix to pool."));
      PoolJob& job = jobs.emplace_back(PoolJob{RowsOf(context->input(i)), bags.at(i)});
      TF_RETURN_IF_ERROR(Allocate(context, i, {job.bags.bag_count, job.rows.width}, &job.output));
    }
    return Require(Pool(jobs, Threads(context)), kBeyondTable);
  }
};
REGISTER_KERNEL_BUILDER(Name("KseCombine").Device(tf::DEVICE_CPU), CombineOp);

// Returns the gradients of KseCombine's sources, which have `counts` rows, times `scale`.
REGISTER_OP("KseSpread")
    .Input("counts: int32")
    .Input("scale: float")
    .Input("gradients: features * float")
    .KSE_BAGS.Output("spread: features * float")
    .KSE_UNKNOWN_SHAPES;

class SpreadOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    std::vector<Bags> bags;
    TF_RETURN_IF_ERROR(ReadBags(context, &bags));
    const tf::Tensor& counts = context->input(0);
    TF_RETURN_IF_ERROR(Require(counts.NumElements() == num_outputs(), "Expected a count each."));
    const float scale = context->input(1).scalar<float>()();
    std::vector<Rows> targets;
    for (int i = 0; i < num_outputs(); ++i) {
      const tf::Tensor& gradient = context->input(2 + i);
      TF_RETURN_IF_ERROR(Require(gradient.dims() == 2 && gradient.dim_size(0) == bags[i].bag_count,
                                 "Expected one gradient for each bag."));
      tf::Tensor* target;
      TF_RETURN_IF_ERROR(
          context->allocate_output(i, {Data<int32_t>(counts)[i], gradient.dim_size(1)}, &target));
      targets.push_back(RowsOf(*target));
    }
    std::atomic<bool> in_range{true};
    Threads(context)(bags.size(), [&](int64_t i) {
      if (!Spread(bags[i], Data<float>(context->input(2 + i)), scale, targets[i])) in_range = false;
    });
    return Require(in_range, kBeyondTable);
  }
};
REGISTER_KERNEL_BUILDER(Name("KseSpread").Device(tf::DEVICE_CPU), SpreadOp);

// Returns one feature's bags, with only the ids at which `is_kept` is true.
REGISTER_OP("KseKeepIds")
    .Input("is_kept: bool")
    .KSE_BAGS.Output("kept_ids: int64")
    .Output("kept_splits: int64")
    .KSE_UNKNOWN_SHAPES;

class KeepIdsOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    std::vector<Bags> features;
    TF_RETURN_IF_ERROR(ReadBags(context, &features));
    const Bags bags = features[0];
    TF_RETURN_IF_ERROR(
        Require(context->input(0).NumElements() == bags.id_count, "Expected a flag for each id."));
    const bool* const is_kept = Data<bool>(context->input(0));
    int64_t* const kept_before = AtLeast(PerThread<std::vector<int64_t>>(), bags.id_count + 1);
    int64_t count = kept_before[0] = 0, end = 0;
    for (int64_t i = 0; i < bags.id_count; ++i) {
      kept_before[i + 1] = count += is_kept[i];
      end = is_kept[i] ? i + 1 : end;
    }
    int64_t *ids, *splits;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {count}, &ids));
    TF_RETURN_IF_ERROR(Allocate(context, 1, {bags.bag_count + 1}, &splits));
    // Whether an id is kept is hard to predict, so each is written, and the next may replace it.
    for (int64_t i = 0; i < end; ++i) ids[kept_before[i]] = bags.ids[i];
    for (int64_t bag = 0; bag <= bags.bag_count; ++bag) splits[bag] = kept_before[bags.Begin(bag)];
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseKeepIds").Device(tf::DEVICE_CPU), KeepIdsOp);

// Returns the first feature that has an id out of range and that id, or -1 twice. The limit 0
// allows any id.
REGISTER_OP("KseFindBadId")
    .Attr("features: int >= 1")
    .Input("ids: features * int64")
    .Attr("limits: list(int)")
    .Output("bad_id: int64")
    .KSE_UNKNOWN_SHAPES;

class FindBadIdOp : public Kernel {
 public:
  explicit FindBadIdOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), limits_(Attribute<Integers>(construction, "limits")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    int64_t* bad_id;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {2}, &bad_id));
    bad_id[0] = bad_id[1] = -1;
    for (int feature = 0; feature < num_inputs(); ++feature) {
      const uint64_t limit = limits_.at(feature);
      const uint64_t* const begin = Data<uint64_t>(context->input(feature));
      const uint64_t* const end = begin + context->input(feature).NumElements();
      uint64_t highest = 0;
      for (const uint64_t* id = begin; limit && id < end; ++id) highest = std::max(highest, *id);
      if (limit && highest >= limit) {
        bad_id[0] = feature;
        bad_id[1] = *std::find_if(begin, end, [&](uint64_t id) { return id >= limit; });
        break;
      }
    }
    return absl::OkStatus();
  }
  const Integers limits_;
};
REGISTER_KERNEL_BUILDER(Name("KseFindBadId").Device(tf::DEVICE_CPU), FindBadIdOp);

}  // namespace kse
