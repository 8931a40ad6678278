// Ops for string keys. kernels/interface.py says what they do.
#include "../core/texts.h"
#include "packed.h"
#include "variables.h"

namespace kse {

// The first two inputs of an op.
#define KSE_TEXTS Input("texts: string").Input("homes: int64")

inline Status CheckTexts(tf::OpKernelContext* context) {
  const int64_t count = context->input(0).NumElements();
  TF_RETURN_IF_ERROR(Require(count == context->input(1).NumElements(), "Expected a home a text."));
  return Require(count < (int64_t{1} << 30), "A lookup has over 2^30 ids. Use smaller batches.");
}

// The variables are a KeyIndex, and the text at each address.
REGISTER_OP("KseIdentify").KSE_TEXTS.KSE_VARIABLES.Attr("create: bool").Output("ids: int64")
    .Output("crowded: string").KSE_UNKNOWN_SHAPES;

class IdentifyOp : public Kernel {
 public:
  explicit IdentifyOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), create_(Attribute<bool>(construction, "create")) {}

 private:
  Status Run(tf::OpKernelContext* context) override {
    TF_RETURN_IF_ERROR(CheckTexts(context));
    Variables variables;
    KeyIndex table;
    tf::Tensor* held;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/false));
    TF_RETURN_IF_ERROR(table.Take(&variables));
    TF_RETURN_IF_ERROR(variables.Next(tf::DT_STRING, 2, &held));
    TF_RETURN_IF_ERROR(Require(table.count() <= held->NumElements(), "The table lacks texts."));
    const tf::tstring* const texts = Data<tf::tstring>(context->input(0));
    const int64_t count = context->input(0).NumElements();
    int64_t* ids;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {count}, &ids));
    const int64_t crowded = Identify(table.index(), Data<tf::tstring>(*held), texts,
                                     Data<int64_t>(context->input(1)), count, create_, ids);
    tf::tstring* refused;
    TF_RETURN_IF_ERROR(Allocate(context, 1, {crowded >= 0}, &refused));
    if (crowded >= 0) *refused = texts[crowded];
    return absl::OkStatus();
  }
  const bool create_;
};
REGISTER_KERNEL_BUILDER(Name("KseIdentify").Device(tf::DEVICE_CPU), IdentifyOp);

// `partition` is the numbers of shards and ranks, and the first rank.
REGISTER_OP("KseWriteTexts").KSE_TEXTS.Attr("partition: list(int) >= 3").Attr("sender: int")
    .Output("tickets: int64").Output("words: int32").Output("lengths: int32").KSE_UNKNOWN_SHAPES;

class WriteTextsOp : public Kernel {
 public:
  explicit WriteTextsOp(tf::OpKernelConstruction* construction)
      : WriteTextsOp(construction, Attribute<Integers>(construction, "partition")) {}

 private:
  WriteTextsOp(tf::OpKernelConstruction* construction, const Integers& numbers)
      : Kernel(construction), partition_(Partition::kHash, 0, numbers[0], numbers[1], numbers[2]),
        sender_(Attribute<int64_t>(construction, "sender")) {}

  Status Run(tf::OpKernelContext* context) override {
    TF_RETURN_IF_ERROR(CheckTexts(context));
    const int64_t count = context->input(0).NumElements();
    int64_t *tickets, total = 0;
    int32_t *words, *lengths;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {count}, &tickets));
    TF_RETURN_IF_ERROR(Allocate(context, 2, {partition_.ranks()}, &lengths));
    const TextMessages<tf::tstring> messages(Data<tf::tstring>(context->input(0)),
                                             Data<int64_t>(context->input(1)), count, partition_,
                                             sender_, tickets);
    for (int64_t rank = 0; rank < partition_.ranks(); ++rank) {
      TF_RETURN_IF_ERROR(Require((total += messages.Words(rank)) <= INT32_MAX, kLongMessage));
      lengths[rank] = messages.Words(rank);
    }
    TF_RETURN_IF_ERROR(Allocate(context, 1, {total}, &words));
    messages.Write(words);
    return absl::OkStatus();
  }
  const Partition partition_;
  const int64_t sender_;
};
REGISTER_KERNEL_BUILDER(Name("KseWriteTexts").Device(tf::DEVICE_CPU), WriteTextsOp);

REGISTER_OP("KseReadTexts").Input("words: int32").Input("lengths: int32").Input("keys: int64")
    .Output("texts: string").KSE_UNKNOWN_SHAPES;

class ReadTextsOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    const tf::Tensor &words = context->input(0), &keys = context->input(2);
    const int32_t* const lengths = Data<int32_t>(context->input(1));
    const int64_t ranks = context->input(1).NumElements();
    tf::tstring* texts;
    TF_RETURN_IF_ERROR(Allocate(context, 0, keys.shape(), &texts));
    return Require(
        ranks && std::accumulate(lengths, lengths + ranks, int64_t{0}) == words.NumElements() &&
            ReadTexts(Data<int32_t>(words), lengths, ranks, Data<int64_t>(keys),
                      keys.NumElements(), texts),
        "The ranks' lookups differ. Give every rank the same features.");
  }
};
REGISTER_KERNEL_BUILDER(Name("KseReadTexts").Device(tf::DEVICE_CPU), ReadTextsOp);

}  // namespace kse
