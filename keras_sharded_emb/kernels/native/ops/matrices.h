// Features' sums and gradients as columns of matrices. kernels/matrices.py has the layout.
#pragma once

#include "../core/merge.h"
#include "support.h"

namespace kse {

// Where one feature's sums go: the first row, and the floats between two rows.
struct OutputColumns {
  float* first;
  int64_t gap;
};

// The outputs of an op with KSE_MATRICES. Feature i has the output `matrix_of[i]`, from the column
// `columns[i]` on. An output that `continued` names takes the other columns from its `begun`.
class OutputMatrices {
 public:
  explicit OutputMatrices(tf::OpKernelConstruction* construction)
      : matrix_widths_(Attribute<Integers>(construction, "matrix_widths")),
        matrix_of_(Attribute<Integers>(construction, "matrix_of")),
        columns_(Attribute<Integers>(construction, "columns")),
        continued_(Attribute<Integers>(construction, "continued")) {}

  // Makes the outputs for features with these bags and widths, and lists each feature's columns.
  Status Make(tf::OpKernelContext* context, const std::vector<Bags>& bags, const Integers& widths,
              std::vector<OutputColumns>* features) const {
    std::vector<tf::Tensor*> matrices(matrix_widths_.size());
    for (size_t i = 0; i < continued_.size(); ++i) {
      TF_RETURN_IF_ERROR(Continue(context, i, &matrices.at(continued_[i])));
    }
    for (size_t i = 0; i < widths.size(); ++i) {
      const int64_t index = matrix_of_.at(i), rows = bags.at(i).bag_count;
      const tf::TensorShape shape = {rows, matrix_widths_.at(index)};
      tf::Tensor*& matrix = matrices[index];
      if (!matrix) TF_RETURN_IF_ERROR(context->allocate_output(index, shape, &matrix));
      TF_RETURN_IF_ERROR(Require(matrix->shape() == shape,
                                 "The features of a stacked output have different numbers of "
                                 "examples. Give each the same batch."));
      features->push_back({Data<float>(*matrix) + columns_.at(i), shape.dim_size(1) - widths[i]});
    }
    return absl::OkStatus();
  }

 private:
  // Makes an output of one of `begun`, which is copied only if something else still holds it.
  Status Continue(tf::OpKernelContext* context, int begun, tf::Tensor** matrix) const {
    int first, last, forwarded = -1;
    TF_RETURN_IF_ERROR(context->op_kernel().InputRange("begun", &first, &last));
    const tf::Tensor& given = context->input(first + begun);
    TF_RETURN_IF_ERROR(context->forward_input_or_allocate_output(
        {first + begun}, continued_[begun], given.shape(), matrix, &forwarded));
    if (forwarded < 0) std::copy_n(Data<float>(given), given.NumElements(), Data<float>(**matrix));
    return absl::OkStatus();
  }

  const Integers matrix_widths_, matrix_of_, columns_, continued_;
};

#define KSE_MATRICES                        \
  Attr("begun_count: int >= 0")             \
      .Input("begun: begun_count * float")  \
      .Attr("continued: list(int)")         \
      .Attr("matrix_widths: list(int)")     \
      .Attr("matrix_of: list(int)")         \
      .Attr("columns: list(int)")           \
      .Attr("outputs: int >= 1")            \
      .Output("sums: outputs * float")

// Sets the gradient of a contribution, whose bags are set, to `width` columns of a matrix.
inline Status ReadColumns(const tf::Tensor& matrix, int64_t column, int64_t width,
                          Contribution* contribution) {
  TF_RETURN_IF_ERROR(Require(matrix.dims() == 2 && column + width <= matrix.dim_size(1) &&
                                 matrix.dim_size(0) == contribution->bags.bag_count,
                             "Expected one gradient for each bag."));
  contribution->gradient = Data<float>(matrix) + column;
  contribution->gap = matrix.dim_size(1) - width;
  return absl::OkStatus();
}

}  // namespace kse
