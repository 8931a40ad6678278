// The op behind `Kernels.keep_best`.
#include "../core/top_k.h"
#include "support.h"

namespace kse {

REGISTER_OP("KseKeepBest").Attr("Id: {int64, string}").Input("best_scores: float")
    .Input("best_ids: Id").Input("queries: float").Input("rows: float").Input("ids: Id")
    .Input("excluded: Id").Input("splits: int64").Output("new_scores: float").Output("new_ids: Id")
    .KSE_UNKNOWN_SHAPES;

template <typename Id>
class KeepBestOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    const tf::Tensor &scores = context->input(0), &best_ids = context->input(1);
    const tf::Tensor &queries = context->input(2), &rows = context->input(3);
    const tf::Tensor &ids = context->input(4), &excluded = context->input(5);
    const tf::Tensor& splits = context->input(6);
    TF_RETURN_IF_ERROR(Require(
        scores.dims() == 2 && queries.dims() == 2 && rows.dims() == 2 && scores.dim_size(1) > 0 &&
            scores.shape() == best_ids.shape() && scores.dim_size(0) == queries.dim_size(0) &&
            rows.dim_size(1) == queries.dim_size(1) && rows.dim_size(0) == ids.NumElements() &&
            splits.NumElements() == queries.dim_size(0) + 1,
        "The queries, the rows and their ids do not match."));
    Bags bags;
    bags.splits = Data<int64_t>(splits);
    bags.id_count = excluded.NumElements();
    bags.bag_count = queries.dim_size(0);
    TF_RETURN_IF_ERROR(Require(bags.WellFormed(), "The row splits do not match the ids."));
    BestSearch<Id> search{Data<float>(queries), Data<float>(rows), Data<Id>(ids),
                          queries.dim_size(0),  rows.dim_size(0),  rows.dim_size(1),
                          scores.dim_size(1),   Data<Id>(excluded), bags.splits};
    TF_RETURN_IF_ERROR(Allocate(context, 0, scores.shape(), &search.best_scores));
    TF_RETURN_IF_ERROR(Allocate(context, 1, scores.shape(), &search.best_ids));
    std::copy_n(Data<float>(scores), scores.NumElements(), search.best_scores);
    std::copy_n(Data<Id>(best_ids), scores.NumElements(), search.best_ids);
    KeepBest(search, Threads(context));
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseKeepBest").Device(tf::DEVICE_CPU).TypeConstraint<int64_t>("Id"),
                        KeepBestOp<int64_t>);
REGISTER_KERNEL_BUILDER(
    Name("KseKeepBest").Device(tf::DEVICE_CPU).TypeConstraint<tf::tstring>("Id"),
    KeepBestOp<tf::tstring>);

}  // namespace kse
