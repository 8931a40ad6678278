// What every op needs to call the core: TensorFlow's stream, scratch memory and checked inputs.
// With KSE_HOST_BUILD the ops are registered for the processor, over the core's host build.
#pragma once

#include <deque>

#include "../../native/core/shared/catch_up.h"
#include "../../native/ops/variables.h"
#include "../core/kse_cuda.h"
#ifndef KSE_HOST_BUILD
#include "xla/stream_executor/stream.h"
#endif

#ifdef KSE_HOST_BUILD
#define KSE_ON_DEVICE(name) Name(name).Device(tensorflow::DEVICE_CPU)
#else
#define KSE_ON_DEVICE(name) Name(name).Device(tensorflow::DEVICE_GPU)
#endif

// The inputs of an op whose tables may lag. `lags` has a row for each of them: the numbers of its
// CatchUp, its place in its history, and its index among the op's tables or features.
#define KSE_LAGS \
  Input("lags: double").Attr("lag_count: int >= 0").Input("cursors: lag_count * int64")
#define KSE_LAGS_ON_HOST HostMemory("lags").HostMemory("cursors")

namespace kse::cuda_ops {

// One op's use of the core. TensorFlow orders all of a GPU's ops and allocations on one stream, so
// a temporary may be released while kernels that use it are still queued.
class Core {
 public:
  explicit Core(tf::OpKernelContext* op) : op_(op) {
#ifndef KSE_HOST_BUILD
    context_.stream = op->op_device_context()->stream()->platform_specific_handle().stream;
#endif
  }

  // Calls a function of the core. If that asks for more scratch memory, it allocates it and calls
  // again.
  template <typename Function, typename... Arguments>
  Status Call(Function function, Arguments... arguments) {
    kse_status status = function(&context_, arguments...);
    if (status == KSE_MORE_SCRATCH) {
      TF_RETURN_IF_ERROR(op_->allocate_temp(tf::DT_UINT8, {context_.scratch_bytes}, &scratch_));
      context_.scratch = scratch_.data();
      status = function(&context_, arguments...);
    }
    if (status == KSE_INVALID) return absl::InvalidArgumentError(context_.error);
    return status == KSE_OK ? absl::OkStatus() : absl::InternalError(context_.error);
  }

  // Copies int64 numbers to the host, which waits for the device.
  Status Read(const tf::Tensor& numbers, Integers* host) {
    host->resize(numbers.NumElements());
    return Call(kse_copy_and_wait, host->data(), numbers.data(), BytesOf(numbers));
  }

  // Allocates a tensor in the device's memory.
  Status Temporary(tf::DataType type, const tf::TensorShape& shape, tf::Tensor* tensor) {
    return op_->allocate_temp(type, shape, tensor);
  }

  // Locks the op's variables. A buffer that must be copied before a write is copied on the device.
  Status Lock(bool writing) {
    return variables.Lock(op_, writing, [this](const tf::Tensor& shared, tf::Tensor* copy) {
      TF_RETURN_IF_ERROR(Temporary(shared.dtype(), shared.shape(), copy));
      return Call(kse_copy, copy->data(), shared.data(), BytesOf(shared));
    });
  }

  // Takes the op's next variables, as one column of a table.
  Status NextRows(int64_t shard_count, int64_t width, kse_rows* found) {
    Rows rows;
    TF_RETURN_IF_ERROR(variables.NextRows(shard_count, width, &rows));
    const auto& shards = shards_.emplace_back(rows.shards.begin(), rows.shards.end());
    *found = {shards.data(), shard_count, width, rows.limit, rows.format};
    return absl::OkStatus();
  }

  // Reads the inputs of KSE_LAGS, and gives each lookup or table that has a lag its own. Each takes
  // the op's next variables: the history's entries, and the shards of the stamps and the slots.
  template <typename Table>
  Status NextLags(std::vector<Table>* tables) {
    constexpr int kNumbers = CatchUp::kNumbers + 2;
    const tf::Tensor* lags;
    tf::OpInputList cursors;
    TF_RETURN_IF_ERROR(op_->input("lags", &lags));
    TF_RETURN_IF_ERROR(op_->input_list("cursors", &cursors));
    TF_RETURN_IF_ERROR(Require(lags->NumElements() == cursors.size() * kNumbers, "Wrong lags."));
    for (int i = 0; i < cursors.size(); ++i) {
      const double* const numbers = Data<double>(*lags) + i * kNumbers;
      const CatchUp rule = CatchUp::Of(numbers);
      const size_t member = numbers[kNumbers - 2], index = numbers[kNumbers - 1];
      tf::Tensor* entries;
      TF_RETURN_IF_ERROR(variables.Next(tf::DT_DOUBLE, 2, &entries));
      TF_RETURN_IF_ERROR(Require(rule.IsWellFormed() && entries->dim_size(1) == rule.entry_width &&
                                     1 + member < size_t(cursors[i].NumElements()) &&
                                     index < tables->size(),
                                 "Wrong lags."));
      const int64_t* const rows = Data<int64_t>(cursors[i]);
      kse_lag& lag = lags_.emplace_back();
      lag = {numbers, {}, {}, Data<double>(*entries), entries->dim_size(0), rows[0],
             rows[1 + member]};
      Table& table = (*tables)[index];
      TF_RETURN_IF_ERROR(NextRows(table.rows.shard_count, 1, &lag.stamps));
      for (int slot = 0; slot < rule.slot_count; ++slot) {
        TF_RETURN_IF_ERROR(NextRows(table.rows.shard_count, table.rows.width, &lag.slots[slot]));
      }
      table.lag = &lag;
    }
    return absl::OkStatus();
  }

  // Describes a float32 matrix as the rows of one shard.
  Status AsRows(const tf::Tensor& matrix, kse_rows* found) {
    TF_RETURN_IF_ERROR(Require(matrix.dims() == 2, "Expected a matrix."));
    *found = {shards_.emplace_back(1, matrix.data()).data(), 1, matrix.dim_size(1),
              matrix.dim_size(0), kFloat32};
    return absl::OkStatus();
  }

  // Reads the inputs `ids`, `splits` and `weights`. Empty splits or weights mean none.
  Status ReadBags(std::vector<kse_bags>* all) {
    tf::OpInputList ids, splits, weights;
    TF_RETURN_IF_ERROR(op_->input_list("ids", &ids));
    TF_RETURN_IF_ERROR(op_->input_list("splits", &splits));
    TF_RETURN_IF_ERROR(op_->input_list("weights", &weights));
    for (int i = 0; i < ids.size(); ++i) {
      const int64_t count = ids[i].NumElements(), edges = splits[i].NumElements();
      const int64_t weight_count = weights[i].NumElements();
      TF_RETURN_IF_ERROR(
          Require(!weight_count || weight_count == count, "Expected one weight for each id."));
      all->push_back({Data<int64_t>(ids[i]), edges ? Data<int64_t>(splits[i]) : nullptr,
                      weight_count ? Data<float>(weights[i]) : nullptr, count,
                      edges ? edges - 1 : count});
    }
    return absl::OkStatus();
  }

  Variables variables;

 private:
  tf::OpKernelContext* op_;
  kse_context context_{};
  tf::Tensor scratch_;
  std::deque<std::vector<void*>> shards_;
  std::deque<kse_lag> lags_;
};

// The base of the ops. It gives their body, Run, a Core.
class CoreOp : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* context) final {
    Core core(context);
    OP_REQUIRES_OK(context, Run(context, core));
  }

 private:
  virtual Status Run(tf::OpKernelContext* context, Core& core) = 0;
};

}  // namespace kse::cuda_ops
