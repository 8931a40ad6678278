// Ops for the dot products of each example's vectors with each other.
#include "../core/interaction.h"
#include "variables.h"

namespace kse {

// The base of ops whose first inputs are `parts`, each of the shape (examples, vectors, width).
class InteractionKernel : public Kernel {
 public:
  explicit InteractionKernel(tf::OpKernelConstruction* construction)
      : Kernel(construction), part_count_(Attribute<int64_t>(construction, "part_count")),
        with_self_(Attribute<bool>(construction, "with_self")) {}

 protected:
  // Checks the parts, and sets their shape and their format.
  Status Describe(tf::OpKernelContext* context, InteractionShape* shape, Format* format) const {
    const tf::Tensor& first = context->input(0);
    *shape = {0, 0, with_self_};
    for (int i = 0; i < part_count_; ++i) {
      const tf::Tensor& part = context->input(i);
      TF_RETURN_IF_ERROR(Require(part.dims() == 3 && part.dim_size(0) == first.dim_size(0) &&
                                     part.dim_size(2) == first.dim_size(2),
                                 "The inputs of a DotInteraction differ in their number of "
                                 "examples or their width. Give them the same."));
      shape->count += part.dim_size(1);
      shape->width = part.dim_size(2);
    }
    return FormatOf(first.dtype(), format);
  }

  // Returns the tensors that tensor_at(i) gives, as parts.
  template <typename Element, typename TensorAt>
  std::vector<InteractionPart<Element>> Parts(TensorAt tensor_at) const {
    std::vector<InteractionPart<Element>> parts;
    for (int i = 0; i < part_count_; ++i) {
      parts.push_back({Data<Element>(tensor_at(i)), tensor_at(i).dim_size(1)});
    }
    return parts;
  }

  // Calls body(first, last) for runs of examples, on several threads.
  template <typename Body>
  static void InRuns(tf::OpKernelContext* context, const InteractionShape& shape, Body body) {
    // A run sets up its matrices, which takes as long as a few examples.
    constexpr int64_t kWorkInRun = 1 << 21, kShortestRun = 16;
    const int64_t work = shape.count * interaction::Padded(shape.count) * (shape.width + 16);
    const int64_t length = std::max(kWorkInRun / (work + 1), kShortestRun);
    const int64_t examples = context->input(0).dim_size(0);
    Threads(context)((examples + length - 1) / length, [&](int64_t run) {
      body(run * length, std::min((run + 1) * length, examples));
    });
  }

  const int64_t part_count_;
  const bool with_self_;
};

#define KSE_INTERACTION                 \
  Attr("T: {float, half, bfloat16}")    \
      .Attr("part_count: int >= 1")     \
      .Attr("with_self: bool")          \
      .Input("parts: part_count * T")

// Returns each example's products, in the order of np.tril_indices.
REGISTER_OP("KseInteract").KSE_INTERACTION.Output("products: T").KSE_UNKNOWN_SHAPES;

class InteractOp : public InteractionKernel {
  using InteractionKernel::InteractionKernel;
  Status Run(tf::OpKernelContext* context) override {
    InteractionShape shape;
    Format format;
    TF_RETURN_IF_ERROR(Describe(context, &shape, &format));
    tf::Tensor* output;
    TF_RETURN_IF_ERROR(
        context->allocate_output(0, {context->input(0).dim_size(0), shape.Pairs()}, &output));
    WithElement(format, [&](auto element) {
      using Element = decltype(element);
      const auto parts = Parts<Element>([&](int i) { return context->input(i); });
      InRuns(context, shape, [&](int64_t first, int64_t last) {
        Interact(shape, parts, first, last, Data<Element>(*output));
      });
    });
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseInteract").Device(tf::DEVICE_CPU), InteractOp);

// Returns the gradients of KseInteract's parts, from `upstream`, which is that of its products.
REGISTER_OP("KseInteractBackward")
    .KSE_INTERACTION.Input("upstream: T")
    .Output("gradients: part_count * T")
    .KSE_UNKNOWN_SHAPES;

class InteractBackwardOp : public InteractionKernel {
  using InteractionKernel::InteractionKernel;
  Status Run(tf::OpKernelContext* context) override {
    InteractionShape shape;
    Format format;
    TF_RETURN_IF_ERROR(Describe(context, &shape, &format));
    const tf::Tensor& upstream = context->input(part_count_);
    TF_RETURN_IF_ERROR(
        Require(upstream.NumElements() == context->input(0).dim_size(0) * shape.Pairs(),
                "Expected one gradient for each product."));
    std::vector<tf::Tensor*> outputs(part_count_);
    for (int i = 0; i < part_count_; ++i) {
      // An example is read whole before its gradient is written, so that may take its place.
      TF_RETURN_IF_ERROR(context->forward_input_or_allocate_output(
          {i}, i, context->input(i).shape(), &outputs[i]));
    }
    WithElement(format, [&](auto element) {
      using Element = decltype(element);
      const auto parts = Parts<Element>([&](int i) { return context->input(i); });
      const auto gradients = Parts<Element>([&](int i) { return *outputs[i]; });
      InRuns(context, shape, [&](int64_t first, int64_t last) {
        InteractBackward(shape, parts, Data<Element>(upstream), first, last, gradients);
      });
    });
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseInteractBackward").Device(tf::DEVICE_CPU), InteractBackwardOp);

}  // namespace kse
