// The ops that check ids, write the messages of requests, and bring arrived requests to the device.
// Each takes the same launches for any number of features. Messages travel in host memory.
#include <numeric>

#include "support.h"

namespace kse::cuda_ops {

// Returns the first feature that has an id out of range and that id, or -1 twice. The limit 0
// allows any id.
class FindBadIdOp : public CoreOp {
 public:
  explicit FindBadIdOp(tf::OpKernelConstruction* construction)
      : CoreOp(construction), limits_(Attribute<Integers>(construction, "limits")) {}

 private:
  Status Run(tf::OpKernelContext* context, Core& core) override {
    TF_RETURN_IF_ERROR(Require(int(limits_.size()) == num_inputs(), "Expected a limit each."));
    std::vector<kse_limited_ids> features;
    for (int i = 0; i < num_inputs(); ++i) {
      const tf::Tensor& ids = context->input(i);
      features.push_back({Data<int64_t>(ids), ids.NumElements(), limits_[i]});
    }
    int64_t* bad_id;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {2}, &bad_id));
    return core.Call(kse_find_bad_id, features.data(), features.size(), bad_id);
  }

  const Integers limits_;
};

REGISTER_OP("KseCudaFindBadId")
    .Attr("features: int >= 1")
    .Input("ids: features * int64")
    .Attr("limits: list(int)")
    .Output("bad_id: int64")
    .KSE_UNKNOWN_SHAPES;
REGISTER_KERNEL_BUILDER(KSE_ON_DEVICE("KseCudaFindBadId").HostMemory("bad_id"), FindBadIdOp);

// Splits each feature's bags into requests, and writes a message for each rank; see `Routes` in
// kernels/interface.py. `partitions` has six numbers for each feature: kse_partition's five, and
// the first of kse_request_spec. `specs` has the other three.
class RouteOp : public CoreOp {
 public:
  explicit RouteOp(tf::OpKernelConstruction* construction)
      : CoreOp(construction), partitions_(Attribute<Integers>(construction, "partitions")),
        specs_(Attribute<Integers>(construction, "specs")) {}

 private:
  enum Output { kWords, kLengths, kRequestCounts, kWordCounts, kFirstOfAnswers };
  enum AnswerList { kIds, kSplits, kWeights };

  Status Run(tf::OpKernelContext* context, Core& core) override {
    std::vector<kse_bags> bags;
    TF_RETURN_IF_ERROR(core.ReadBags(&bags));
    const int64_t count = bags.size();
    const tf::Tensor& bad_id = context->input(num_inputs() - 1);
    TF_RETURN_IF_ERROR(Require(partitions_.size() == 6 * bags.size() &&
                                   specs_.size() == 3 * bags.size() && bad_id.NumElements() == 2,
                               "Expected a partition and a spec for each feature, and a bad id."));
    std::vector<kse_feature> features(count);
    int64_t id_count = 0;
    for (int64_t i = 0; i < count; ++i) {
      TF_RETURN_IF_ERROR(Describe(context, i, bags[i], &features[i]));
      id_count += bags[i].id_count;
    }

    const int64_t ranks = features[0].partition.ranks;
    const int64_t room = 4 * id_count + ranks * (4 + 2 * count);
    Integers answer_counts(count);
    kse_routed routed{};
    routed.answer_counts = answer_counts.data();
    TF_RETURN_IF_ERROR(Allocate(context, kWords, {room}, &routed.words));
    TF_RETURN_IF_ERROR(Allocate(context, kLengths, {ranks}, &routed.lengths));
    TF_RETURN_IF_ERROR(Allocate(context, kRequestCounts, {count, ranks}, &routed.request_counts));
    TF_RETURN_IF_ERROR(Allocate(context, kWordCounts, {count, ranks}, &routed.word_counts));
    TF_RETURN_IF_ERROR(
        core.Call(kse_route, features.data(), count, Data<int64_t>(bad_id), &routed));

    Shorten(context, kWords, std::accumulate(routed.lengths, routed.lengths + ranks, int64_t{0}));
    for (int64_t i = 0; i < count; ++i) {
      Shorten(context, OutputOf(kIds, i), answer_counts[i]);
      if (bags[i].weights) Shorten(context, OutputOf(kWeights, i), answer_counts[i]);
    }
    return absl::OkStatus();
  }

  // Describes the i-th feature, and allocates its answers for the worst case.
  Status Describe(tf::OpKernelContext* context, int64_t i, const kse_bags& bags,
                  kse_feature* feature) const {
    const int64_t* const numbers = &partitions_[6 * i];
    const int64_t* const flags = &specs_[3 * i];
    feature->bags = bags;
    feature->partition = {numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]};
    feature->spec = {numbers[5], flags[0], flags[1], flags[2]};
    TF_RETURN_IF_ERROR(Require(!feature->spec.has_weights || bags.weights || !bags.id_count,
                               "Expected one weight for each id."));
    const int64_t split_count = bags.splits ? bags.bag_count + 1 : 0;
    const int64_t weight_count = bags.weights ? bags.id_count : 0;
    kse_answers& answers = feature->answers;
    TF_RETURN_IF_ERROR(Allocate(context, OutputOf(kIds, i), {bags.id_count}, &answers.ids));
    TF_RETURN_IF_ERROR(Allocate(context, OutputOf(kSplits, i), {split_count}, &answers.splits));
    return Allocate(context, OutputOf(kWeights, i), {weight_count}, &answers.weights);
  }

  int OutputOf(AnswerList list, int64_t feature) const {
    const int64_t count = specs_.size() / 3;
    return kFirstOfAnswers + list * count + feature;
  }

  // Cuts an output to its first `count` elements, without a copy.
  static void Shorten(tf::OpKernelContext* context, int output, int64_t count) {
    tf::Tensor* const tensor = context->mutable_output(output);
    *tensor = tensor->Slice(0, count);
  }

  const Integers partitions_, specs_;
};

REGISTER_OP("KseCudaRoute")
    .KSE_BAGS.Input("bad_id: int64")
    .Attr("partitions: list(int)")
    .Attr("specs: list(int)")
    .Output("words: int32")
    .Output("lengths: int32")
    .Output("request_counts: int32")
    .Output("word_counts: int32")
    .Output("answer_ids: features * int64")
    .Output("answer_splits: features * int64")
    .Output("answer_weights: features * float")
    .KSE_UNKNOWN_SHAPES;
REGISTER_KERNEL_BUILDER(KSE_ON_DEVICE("KseCudaRoute")
                            .HostMemory("bad_id")
                            .HostMemory("words")
                            .HostMemory("lengths")
                            .HostMemory("request_counts")
                            .HostMemory("word_counts"),
                        RouteOp);

// Brings tensors from host memory to the device in one copy, where TensorFlow would make one for
// each. The outputs share a buffer.
class UploadOp : public CoreOp {
  using CoreOp::CoreOp;

  // TensorFlow's own ops need their inputs aligned.
  static constexpr int64_t kAlignment = tf::Allocator::kAllocatorAlignment;

  Status Run(tf::OpKernelContext* context, Core& core) override {
    Integers starts = {0};
    for (int i = 0; i < num_inputs(); ++i) {
      const int64_t blocks = (BytesOf(context->input(i)) + kAlignment - 1) / kAlignment;
      starts.push_back(starts.back() + blocks * kAlignment);
    }
    std::vector<char> joined(starts.back());
    tf::Tensor uploaded;
    TF_RETURN_IF_ERROR(core.Temporary(tf::DT_UINT8, {starts.back()}, &uploaded));
    for (int i = 0; i < num_inputs(); ++i) {
      const tf::Tensor& input = context->input(i);
      std::copy_n(Data<char>(input), BytesOf(input), joined.data() + starts[i]);
      const tf::Tensor bytes = uploaded.Slice(starts[i], starts[i] + BytesOf(input));
      tf::Tensor output;
      TF_RETURN_IF_ERROR(output.BitcastFrom(bytes, input.dtype(), input.shape()));
      context->set_output(i, output);
    }
    return core.Call(kse_copy_and_wait, uploaded.data(), joined.data(), starts.back());
  }
};

REGISTER_OP("KseCudaUpload")
    .Attr("types: list({int64, float})")
    .Input("on_host: types")
    .Output("on_device: types")
    .KSE_UNKNOWN_SHAPES;
REGISTER_KERNEL_BUILDER(KSE_ON_DEVICE("KseCudaUpload").HostMemory("on_host"), UploadOp);

}  // namespace kse::cuda_ops
