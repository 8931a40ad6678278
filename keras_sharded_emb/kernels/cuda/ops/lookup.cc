// The ops of the forward pass: pooling, and initial rows.
#include "support.h"

namespace kse::cuda_ops {

// Returns the weighted sum of each bag's rows. They are in `variables`, or without `shard_counts`
// in `sources`.
class PoolOp : public CoreOp {
 public:
  explicit PoolOp(tf::OpKernelConstruction* construction) : CoreOp(construction) {
    if (!construction->HasAttr("shard_counts")) return;
    shard_counts_ = Attribute<Integers>(construction, "shard_counts");
    widths_ = Attribute<Integers>(construction, "widths");
  }

 private:
  Status Run(tf::OpKernelContext* context, Core& core) override {
    std::vector<kse_bags> features;
    TF_RETURN_IF_ERROR(core.ReadBags(&features));
    if (!widths_.empty()) TF_RETURN_IF_ERROR(core.Lock(false));
    std::vector<kse_lookup> lookups(features.size());
    for (size_t i = 0; i < features.size(); ++i) {
      kse_lookup& lookup = lookups[i];
      lookup.bags = features[i];
      TF_RETURN_IF_ERROR(widths_.empty()
                             ? core.AsRows(context->input(i), &lookup.rows)
                             : core.NextRows(shard_counts_.at(i), widths_.at(i), &lookup.rows));
      const tf::TensorShape shape{lookup.bags.bag_count, lookup.rows.width};
      TF_RETURN_IF_ERROR(Allocate(context, i, shape, &lookup.sums));
    }
    if (!widths_.empty()) TF_RETURN_IF_ERROR(core.NextLags(&lookups));
    return core.Call(kse_pool, lookups.data(), lookups.size());
  }

  Integers shard_counts_, widths_;
};

REGISTER_OP("KseCudaPool")
    .KSE_VARIABLES.KSE_BAGS.KSE_LAGS.Attr("shard_counts: list(int)")
    .Attr("widths: list(int) >= 1")
    .Output("sums: features * float")
    .KSE_UNKNOWN_SHAPES;
REGISTER_KERNEL_BUILDER(KSE_ON_DEVICE("KseCudaPool").HostMemory("variables").KSE_LAGS_ON_HOST,
                        PoolOp);

REGISTER_OP("KseCudaCombine")
    .Input("sources: features * float")
    .KSE_BAGS.Output("sums: features * float")
    .KSE_UNKNOWN_SHAPES;
REGISTER_KERNEL_BUILDER(KSE_ON_DEVICE("KseCudaCombine"), PoolOp);

// Gives consecutive rows their initial values. `run` has the first address, the number of rows, and
// without `ids` the first id and their step.
class FillRowsOp : public CoreOp {
 public:
  explicit FillRowsOp(tf::OpKernelConstruction* construction)
      : CoreOp(construction), width_(Attribute<int64_t>(construction, "width")),
        offset_(Attribute<float>(construction, "offset")),
        scale_(Attribute<float>(construction, "scale")) {}

 private:
  Status Run(tf::OpKernelContext* context, Core& core) override {
    const Integers run = IntegersOf(context->input(0));
    const tf::Tensor &ids = context->input(1), &seed = context->input(2);
    const bool has_ids = ids.NumElements();
    TF_RETURN_IF_ERROR(Require(
        run.size() == 4 && (!has_ids || ids.NumElements() == run[1]) && seed.NumElements() == 1,
        "Expected a run of rows, an id for each, and a seed."));
    kse_new_rows wanted{{},
                        run[0],
                        run[1],
                        has_ids ? Data<int64_t>(ids) : nullptr,
                        run[2],
                        run[3],
                        Data<int64_t>(seed),
                        offset_,
                        scale_};
    TF_RETURN_IF_ERROR(core.Lock(true));
    TF_RETURN_IF_ERROR(core.NextRows(context->num_inputs() - 3, width_, &wanted.rows));
    return core.Call(kse_fill_rows, &wanted);
  }

  const int64_t width_;
  const float offset_, scale_;
};

REGISTER_OP("KseCudaFillRows")
    .Input("run: int64")
    .Input("ids: int64")
    .Input("seed: int64")
    .KSE_VARIABLES.Attr("width: int")
    .Attr("offset: float")
    .Attr("scale: float")
    .KSE_UNKNOWN_SHAPES;
REGISTER_KERNEL_BUILDER(KSE_ON_DEVICE("KseCudaFillRows").HostMemory("run").HostMemory("variables"),
                        FillRowsOp);

}  // namespace kse::cuda_ops
