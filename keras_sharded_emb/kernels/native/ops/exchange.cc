// Ops that write and read the messages of a lookup, for all features and ranks at once.
#include "../core/pool.h"
#include "../core/requests.h"
#include "matrices.h"
#include "packed.h"
#include "sources.h"

namespace kse {

// The base of ops that write or read requests. Its attribute `specs` has three numbers for each
// feature, those of RequestSpec.
class RequestKernel : public Kernel {
 public:
  explicit RequestKernel(tf::OpKernelConstruction* construction) : Kernel(construction) {
    const Integers numbers = Attribute<Integers>(construction, "specs");
    for (size_t i = 0; i + 3 <= numbers.size(); i += 3) {
      specs_.push_back({numbers[i] != 0, numbers[i + 1] != 0, numbers[i + 2] != 0});
    }
  }

 protected:
  std::vector<RequestSpec> specs_;
};

// Splits each feature's bags into requests, and writes a message for each rank; see `Routes` in
// kernels/interface.py. `partitions` has six numbers for each feature: Partition's five, and
// whether repeats may be merged.
REGISTER_OP("KseRoute")
    .KSE_BAGS.Input("bad_id: int64")
    .Attr("partitions: list(int)")
    .Attr("specs: list(int)")
    .Output("words: int32")
    .Output("lengths: int32")
    .Output("request_counts: int32")
    .Output("word_counts: int32")
    .Output("answers: int64")
    .KSE_UNKNOWN_SHAPES;

class RouteOp : public RequestKernel {
 public:
  explicit RouteOp(tf::OpKernelConstruction* construction) : RequestKernel(construction) {
    const Integers numbers = Attribute<Integers>(construction, "partitions");
    for (size_t i = 0; i + 6 <= numbers.size(); i += 6) {
      const int64_t* n = &numbers[i];
      partitions_.emplace_back(static_cast<Partition::Kind>(n[0]), n[1], n[2], n[3], n[4]);
      may_merge_.push_back(n[5]);
    }
  }

 private:
  Status Run(tf::OpKernelContext* context) override {
    std::vector<Bags> bags;
    TF_RETURN_IF_ERROR(ReadBags(context, &bags));
    const tf::Tensor& bad_id = context->input(num_inputs() - 1);
    TF_RETURN_IF_ERROR(Require(bags.size() == partitions_.size() && bags.size() == specs_.size() &&
                                   bad_id.NumElements() == 2,
                               "Expected a partition and a form for each feature, and a fault."));
    const int64_t features = bags.size(), ranks = partitions_[0].ranks();
    for (int64_t i = 0; i < features; ++i) {
      TF_RETURN_IF_ERROR(Require(!specs_[i].has_weights || bags[i].weights || !bags[i].id_count,
                                 "Expected one weight for each id."));
    }
    std::vector<Route> routes(features);
    const Parallel parallel = Threads(context);
    parallel(features,
             [&](int64_t i) { routes[i] = RouteBags(bags[i], partitions_[i], may_merge_[i]); });

    int32_t *words, *lengths, *request_counts, *word_counts;
    TF_RETURN_IF_ERROR(Allocate(context, 1, {ranks}, &lengths));
    TF_RETURN_IF_ERROR(Allocate(context, 2, {features, ranks}, &request_counts));
    TF_RETURN_IF_ERROR(Allocate(context, 3, {features, ranks}, &word_counts));
    std::fill_n(lengths, ranks, kBadIdWords);
    int64_t total = ranks * kBadIdWords;
    Integers starts = {0};
    for (int64_t i = 0; i < features; ++i) {
      for (int64_t rank = 0; rank < ranks; ++rank) {
        const int64_t count = *request_counts++ = routes[i].bag_counts[rank];
        const int64_t size =
            specs_[i].HeaderWords() + specs_[i].BodyWords(routes[i].key_counts[rank], count);
        TF_RETURN_IF_ERROR(Require((total += size) <= INT32_MAX, kLongMessage));
        lengths[rank] += * word_counts++ = size;
      }
      bags[i] = AnswerBags(routes[i], bags[i]);
      starts.push_back(starts.back() + SerializedLength(bags[i]));
    }
    int64_t* answers;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {total}, &words));
    TF_RETURN_IF_ERROR(Allocate(context, 4, {starts.back()}, &answers));
    WriteRequests(specs_, routes, Data<int64_t>(bad_id), ranks, words);
    parallel(features, [&](int64_t i) { SerializeBags(bags[i], answers + starts[i]); });
    return absl::OkStatus();
  }
  std::vector<Partition> partitions_;
  Integers may_merge_;
};
REGISTER_KERNEL_BUILDER(Name("KseRoute").Device(tf::DEVICE_CPU), RouteOp);

// Returns each feature's requests, from the messages that have reached this rank. `splits` and
// `weights` are those of the features that have any.
REGISTER_OP("KseReadRequests")
    .Input("words: int32")
    .Input("lengths: int32")
    .Attr("specs: list(int)")
    .Attr("features: int >= 1")
    .Attr("with_splits: int >= 0")
    .Attr("with_weights: int >= 0")
    .Output("request_counts: int32")
    .Output("bad_ids: int64")
    .Output("keys: features * int64")
    .Output("splits: with_splits * int64")
    .Output("weights: with_weights * float")
    .KSE_UNKNOWN_SHAPES;

class ReadRequestsOp : public RequestKernel {
  using RequestKernel::RequestKernel;
  Status Run(tf::OpKernelContext* context) override {
    const tf::Tensor& words = context->input(0);
    const int32_t* const lengths = Data<int32_t>(context->input(1));
    const int64_t features = specs_.size(), ranks = context->input(1).NumElements();
    int32_t* request_counts;
    int64_t* bad_ids;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {features, ranks}, &request_counts));
    TF_RETURN_IF_ERROR(Allocate(context, 1, {ranks, 2}, &bad_ids));
    ReceivedRequests received;
    TF_RETURN_IF_ERROR(
        Require(std::accumulate(lengths, lengths + ranks, int64_t{0}) == words.NumElements() &&
                    received.Open(specs_, Data<int32_t>(words), lengths, ranks, bad_ids),
                "The ranks' lookups differ. Give every rank the same features, with weights on "
                "all or on none, and ids with the same number of axes."));
    int next_splits = 2 + features, next_weights = next_splits;
    for (const RequestSpec& spec : specs_) next_weights += spec.has_splits;
    for (int64_t i = 0; i < features; ++i) {
      int64_t key_count = 0, bag_count = 0, *keys, *splits = nullptr;
      float* weights = nullptr;
      for (int64_t rank = 0; rank < ranks; ++rank) {
        key_count += received.Keys(i, rank);
        bag_count += * request_counts++ = received.Bags(i, rank);
      }
      TF_RETURN_IF_ERROR(Allocate(context, 2 + i, {key_count}, &keys));
      if (specs_[i].has_splits) {
        TF_RETURN_IF_ERROR(Allocate(context, next_splits++, {bag_count + 1}, &splits));
      }
      if (specs_[i].has_weights) {
        TF_RETURN_IF_ERROR(Allocate(context, next_weights++, {key_count}, &weights));
      }
      received.Read(i, keys, splits, weights);
    }
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseReadRequests").Device(tf::DEVICE_CPU), ReadRequestsOp);

// The base of ops whose first input is the counts of a PackedVectors.
class PackedKernel : public Kernel {
 public:
  explicit PackedKernel(tf::OpKernelConstruction* construction)
      : Kernel(construction), widths_(Attribute<Integers>(construction, "widths")),
        rank_(Attribute<int64_t>(construction, "rank")) {}

 protected:
  // Makes `packed` with the op's layout, and without buffers.
  Status Describe(tf::OpKernelContext* context, std::optional<PackedVectors>* packed) const {
    return DescribePacked(context->input(0), widths_, rank_, packed);
  }

  // Allocates the outputs of KSE_PACKED_OUTPUTS, and makes `described` a view of them.
  Status AllocatePacked(tf::OpKernelContext* context,
                        std::optional<PackedVectors>* described) const {
    TF_RETURN_IF_ERROR(Describe(context, described));
    PackedVectors& packed = **described;
    TF_RETURN_IF_ERROR(Require(packed.others_size() <= INT32_MAX, kLongMessage));
    float *others, *own;
    int32_t* lengths;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {packed.others_size()}, &others));
    TF_RETURN_IF_ERROR(Allocate(context, 1, {packed.ranks()}, &lengths));
    TF_RETURN_IF_ERROR(Allocate(context, 2, {packed.own_size()}, &own));
    std::copy(packed.sizes().begin(), packed.sizes().end(), lengths);
    packed.Attach(others, own);
    return absl::OkStatus();
  }

  const Integers widths_;
  const int64_t rank_;
};

#define KSE_PACKED Input("counts: int32").Attr("widths: list(int)").Attr("rank: int")
#define KSE_PACKED_OUTPUTS Output("others: float").Output("lengths: int32").Output("own: float")

// Sums the rows of each request, straight into the messages that take the answers back.
REGISTER_OP("KsePoolPacked")
    .KSE_PACKED.KSE_VARIABLES.KSE_BAGS.Attr("shard_counts: list(int)")
    .Attr("links: list(int)")
    .KSE_PACKED_OUTPUTS.KSE_UNKNOWN_SHAPES;

class PoolPackedOp : public PackedKernel {
 public:
  explicit PoolPackedOp(tf::OpKernelConstruction* construction)
      : PackedKernel(construction),
        shard_counts_(Attribute<Integers>(construction, "shard_counts")),
        links_(Attribute<Integers>(construction, "links")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    std::optional<PackedVectors> packed;
    TF_RETURN_IF_ERROR(AllocatePacked(context, &packed));
    Sources sources;
    TF_RETURN_IF_ERROR(sources.Open(context, shard_counts_, widths_, links_));
    RequestsByRank by_rank;
    std::vector<PoolJob> jobs;
    for (size_t i = 0; i < widths_.size(); ++i) {
      const Rows& rows = sources.rows[i];
      const Bags& bags = sources.bags.at(i);
      const auto add = [&](const Bags& part, float* piece) {
        jobs.push_back({rows, part, piece, sources.LagOf(i)});
      };
      TF_RETURN_IF_ERROR(Require(by_rank.ForEach(bags, *packed, i, add), kUnequalPieces));
    }
    return Require(Pool(jobs, Threads(context)), kBeyondTable);
  }
  const Integers shard_counts_, links_;
};
REGISTER_KERNEL_BUILDER(Name("KsePoolPacked").Device(tf::DEVICE_CPU), PoolPackedOp);

// Returns each feature's bags of answers, from KseRoute's output `answers`.
inline std::vector<Bags> AnswersIn(const tf::Tensor& answers) {
  return ParseBags(Data<int64_t>(answers), answers.NumElements());
}

// Adds up the owners' answers for each feature's bags, reading them in their messages.
REGISTER_OP("KseCombinePacked")
    .KSE_PACKED.Input("answers: int64")
    .Input("others: float")
    .Input("own: float")
    .KSE_MATRICES.KSE_UNKNOWN_SHAPES;

class CombinePackedOp : public PackedKernel {
 public:
  explicit CombinePackedOp(tf::OpKernelConstruction* construction)
      : PackedKernel(construction), matrices_(construction) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    std::optional<PackedVectors> packed;
    TF_RETURN_IF_ERROR(Describe(context, &packed));
    TF_RETURN_IF_ERROR(AttachTensors(context->input(2), context->input(3), &*packed));
    const std::vector<Bags> bags = AnswersIn(context->input(1));
    std::vector<OutputColumns> outputs;
    TF_RETURN_IF_ERROR(matrices_.Make(context, bags, widths_, &outputs));
    // A task takes some neighbours, or two threads would write to the same cache lines at once.
    constexpr size_t kFeaturesInTask = 4;
    const size_t count = outputs.size();
    const size_t step = count > size_t(num_outputs()) ? kFeaturesInTask : 1;
    std::atomic<bool> is_whole{true};
    Threads(context)((count + step - 1) / step, [&](int64_t task) {
      for (size_t i = task * step; i < std::min((task + 1) * step, count); ++i) {
        const auto [first, gap] = outputs[i];
        if (!CombineAnswers(*packed, i, bags[i], first, gap)) is_whole = false;
      }
    });
    return Require(is_whole, kUnequalPieces);
  }
  const OutputMatrices matrices_;
};
REGISTER_KERNEL_BUILDER(Name("KseCombinePacked").Device(tf::DEVICE_CPU), CombinePackedOp);

// Writes the answers' gradients, times `scale`, into messages for their owners. `chosen` says which
// of the features in `answers` the gradients are for, and `columns` where in its matrix each starts.
REGISTER_OP("KseSpreadPacked")
    .KSE_PACKED.Input("answers: int64")
    .Input("scale: float")
    .Attr("features: int >= 1")
    .Input("gradients: features * float")
    .Attr("chosen: list(int)")
    .Attr("columns: list(int)")
    .KSE_PACKED_OUTPUTS.KSE_UNKNOWN_SHAPES;

class SpreadPackedOp : public PackedKernel {
 public:
  explicit SpreadPackedOp(tf::OpKernelConstruction* construction)
      : PackedKernel(construction), chosen_(Attribute<Integers>(construction, "chosen")),
        columns_(Attribute<Integers>(construction, "columns")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    std::optional<PackedVectors> packed;
    TF_RETURN_IF_ERROR(AllocatePacked(context, &packed));
    const std::vector<Bags> bags = AnswersIn(context->input(1));
    const float scale = context->input(2).scalar<float>()();
    std::vector<Contribution> given(widths_.size());
    for (size_t i = 0; i < given.size(); ++i) {
      given[i].bags = bags.at(chosen_.at(i));
      TF_RETURN_IF_ERROR(ReadColumns(context->input(3 + i), columns_.at(i), widths_[i], &given[i]));
    }
    std::atomic<bool> is_whole{true};
    Threads(context)(given.size(), [&](int64_t i) {
      const auto& [own_bags, gradient, gap] = given[i];
      if (!SpreadToAnswers(*packed, i, own_bags, gradient, scale, gap)) is_whole = false;
    });
    return Require(is_whole, kUnequalPieces);
  }
  const Integers chosen_, columns_;
};
REGISTER_KERNEL_BUILDER(Name("KseSpreadPacked").Device(tf::DEVICE_CPU), SpreadPackedOp);

}  // namespace kse
