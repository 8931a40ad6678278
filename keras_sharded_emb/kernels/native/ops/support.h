// What every op needs from TensorFlow: threads, locked variables and checked inputs.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "../core/common.h"
#include "../core/mapping.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/allocation_description.pb.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/framework/resource_var.h"
#include "tensorflow/core/platform/threadpool.h"

namespace kse {

namespace tf = tensorflow;
using absl::Status;

constexpr char kBeyondTable[] = "An address lies beyond the rows that this rank holds.";

inline Status Require(bool condition, const char* message) {
  return condition ? absl::OkStatus() : absl::InvalidArgumentError(message);
}

// An op whose body returns a status.
class Kernel : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* context) final { OP_REQUIRES_OK(context, Run(context)); }

 private:
  virtual Status Run(tf::OpKernelContext* context) = 0;
};

// Tasks are taken in turn by the calling thread and TensorFlow's pool. The caller waits for the
// tasks and not for the helpers, which a busy pool may start late.
inline Parallel Threads(tf::OpKernelContext* context) {
  const auto* workers = context->device()->tensorflow_cpu_worker_threads();
  return [workers](int64_t count, const std::function<void(int64_t)>& task) {
    struct Progress {
      std::atomic<int64_t> next{0}, done{0};
      std::mutex mutex;
      std::condition_variable finished;
    };
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, count, task = &task] {
      for (int64_t index; (index = progress->next++) < count;) {
        (*task)(index);
        if (++progress->done == count) {
          std::lock_guard<std::mutex> lock(progress->mutex);
          progress->finished.notify_one();
        }
      }
    };
    for (int64_t i = 1; i < std::min<int64_t>(workers->num_threads, count); ++i) {
      workers->workers->Schedule(work);
    }
    work();
    std::unique_lock<std::mutex> lock(progress->mutex);
    progress->finished.wait(lock, [&] { return progress->done == count; });
  };
}

template <typename Element>
Element* Data(const tf::Tensor& tensor) {
  return static_cast<Element*>(tensor.data());
}

class MappedBuffer : public tf::TensorBuffer {
 public:
  explicit MappedBuffer(Mapping&& memory)
      : tf::TensorBuffer(memory.data()), mapping(std::move(memory)) {}
  size_t size() const override { return mapping.size(); }
  tf::TensorBuffer* root_buffer() override { return this; }
  void FillAllocationDescription(tf::AllocationDescription* description) const override {
    description->set_allocator_name("keras_sharded_emb");
  }

  Mapping mapping;
};

// Gives a matrix more rows, in place once it is mapped. Nothing else may share its buffer.
inline Status GrowRows(tf::Tensor* matrix, int64_t rows) {
  const tf::TensorShape shape({rows, matrix->dim_size(1)});
  const size_t bytes = shape.num_elements() * tf::DataTypeSize(matrix->dtype());
  auto* mapped = dynamic_cast<MappedBuffer*>(tf::DMAHelper::buffer(matrix));
  if (mapped && bytes <= mapped->size()) {
    *matrix = tf::Tensor(matrix->dtype(), shape, mapped);
    return absl::OkStatus();
  }
  Mapping fresh;
  Mapping& mapping = mapped ? mapped->mapping : fresh;
  if (!mapping.Grow(std::max(bytes, mapping.size() * 3 / 2))) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "No memory for ", rows, " table rows (", bytes, " bytes). Use more ranks or fewer rows."));
  }
  if (!mapped && matrix->NumElements()) {
    std::memcpy(mapping.data(), matrix->data(), matrix->TotalBytes());
  }
  tf::core::RefCountPtr<MappedBuffer> buffer(new MappedBuffer(std::move(mapping)));
  *matrix = tf::Tensor(matrix->dtype(), shape, buffer.get());
  return absl::OkStatus();
}

inline tf::Tensor EmptyMatrix(tf::DataType type, int64_t width) {
  return tf::Tensor(type, tf::TensorShape({0, width}));
}

// Holds the locks of an op's `variables` input, taken in address order so that ops cannot deadlock.
class Variables {
 public:
  Status Lock(tf::OpKernelContext* context, bool writing) {
    tf::OpInputList handles;
    TF_RETURN_IF_ERROR(context->input_list("variables", &handles));
    std::vector<tf::Var*> ordered;
    for (const tf::Tensor& handle : handles) {
      TF_RETURN_IF_ERROR(Require(handle.NumElements() == 1, "Expected a variable's handle."));
      variables_.emplace_back();
      TF_RETURN_IF_ERROR(
          tf::LookupResource(context, *Data<tf::ResourceHandle>(handle), &variables_.back()));
      ordered.push_back(variables_.back().get());
    }
    std::sort(ordered.begin(), ordered.end());
    ordered.erase(std::unique(ordered.begin(), ordered.end()), ordered.end());
    for (tf::Var* variable : ordered) {
      if (!writing) {
        readers_.emplace_back(*variable->mu());
        continue;
      }
      writers_.emplace_back(*variable->mu());
      // TensorFlow's rule for sparse writes: leave earlier readers their buffer, and make later
      // ones copy. A training step never reads a whole shard, so it never copies one.
      tf::Tensor* tensor = variable->tensor();
      if (tensor->NumElements() && !tensor->RefCountIsOne()) {
        tf::Tensor copy(tensor->dtype(), tensor->shape());
        std::memcpy(copy.data(), tensor->data(), tensor->TotalBytes());
        *tensor = copy;
      }
      variable->copy_on_read_mode.store(true);
    }
    return absl::OkStatus();
  }

  // Hands out the variables in the order of the input.
  Status Next(tf::DataType type, int rank, tf::Tensor** tensor) {
    TF_RETURN_IF_ERROR(Require(next_ < variables_.size(), "Too few variables."));
    *tensor = variables_[next_++]->tensor();
    return Require((*tensor)->dtype() == type && (*tensor)->dims() == rank,
                   "A table's variable has the wrong type or rank.");
  }

  Status NextRows(int64_t shard_count, int64_t width, Rows* rows) {
    rows->width = width;
    for (int64_t shard = 0; shard < shard_count; ++shard) {
      tf::Tensor* tensor;
      TF_RETURN_IF_ERROR(Next(tf::DT_FLOAT, 2, &tensor));
      TF_RETURN_IF_ERROR(Require(tensor->dim_size(1) == width, "A shard has the wrong width."));
      const int64_t limit = tensor->dim_size(0) * shard_count + shard;
      rows->limit = shard ? std::min(rows->limit, limit) : limit;
      rows->shards.push_back(Data<float>(*tensor));
    }
    return absl::OkStatus();
  }

 private:
  std::vector<tf::core::RefCountPtr<tf::Var>> variables_;
  std::vector<tf::tf_shared_lock> readers_;
  std::vector<tf::mutex_lock> writers_;
  size_t next_ = 0;
};

// Reads the inputs `ids`, `splits` and `weights`. Empty splits or weights mean none.
inline Status ReadBags(tf::OpKernelContext* context, std::vector<Bags>* all) {
  tf::OpInputList ids, splits, weights;
  TF_RETURN_IF_ERROR(context->input_list("ids", &ids));
  TF_RETURN_IF_ERROR(context->input_list("splits", &splits));
  TF_RETURN_IF_ERROR(context->input_list("weights", &weights));
  int64_t total = 0;
  for (int i = 0; i < ids.size(); ++i) {
    Bags bags;
    bags.ids = Data<int64_t>(ids[i]);
    total += bags.id_count = bags.bag_count = ids[i].NumElements();
    if (splits[i].NumElements()) {
      bags.splits = Data<int64_t>(splits[i]);
      bags.bag_count = splits[i].NumElements() - 1;
    }
    if (weights[i].NumElements()) {
      TF_RETURN_IF_ERROR(
          Require(weights[i].NumElements() == bags.id_count, "Expected one weight for each id."));
      bags.weights = Data<float>(weights[i]);
    }
    TF_RETURN_IF_ERROR(Require(bags.WellFormed(), "The row splits do not match the ids."));
    all->push_back(bags);
  }
  return Require(total < (int64_t{1} << 30), "A lookup has over 2^30 ids. Use smaller batches.");
}

template <typename Element>
Status Allocate(tf::OpKernelContext* context, int output, tf::TensorShape shape, Element** data) {
  tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(context->allocate_output(output, shape, &tensor));
  *data = Data<Element>(*tensor);
  return absl::OkStatus();
}

template <typename Value>
Value Attribute(tf::OpKernelConstruction* construction, const char* name) {
  Value value{};
  const Status status = construction->GetAttr(name, &value);
  if (!status.ok()) construction->CtxFailure(status);
  return value;
}

using Integers = std::vector<int64_t>;

// The inputs that ReadBags reads, and the shapes, which Python sets.
#define KSE_BAGS \
  Attr("features: int >= 1").Input("ids: features * int64").Input("splits: features * int64") \
      .Input("weights: features * float")
#define KSE_VARIABLES Attr("variable_count: int >= 1").Input("variables: variable_count * resource")
#define KSE_UNKNOWN_SHAPES SetShapeFn(tensorflow::shape_inference::UnknownShape)

}  // namespace kse
