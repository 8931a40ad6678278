// Ops that create rows: whole shards at once, or a dynamic table's on first sight.
#include "../core/index.h"
#include "../core/random.h"
#include "support.h"

namespace kse {

// `layout` is the number of rows, their width, the first id, the step between ids, and the seed.
REGISTER_OP("KseNewShard").Input("layout: int64").Input("offset: float").Input("scale: float")
    .Output("shard: float").SetIsStateful().KSE_UNKNOWN_SHAPES;

class NewShardOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    TF_RETURN_IF_ERROR(Require(context->input(0).NumElements() == 5, "Expected five numbers."));
    const int64_t* layout = Data<int64_t>(context->input(0));
    const int64_t rows = layout[0], width = layout[1];
    const Uniform uniform{static_cast<uint64_t>(layout[4]), context->input(1).scalar<float>()(),
                          context->input(2).scalar<float>()()};
    tf::Tensor shard = EmptyMatrix(tf::DT_FLOAT, width);
    TF_RETURN_IF_ERROR(GrowRows(&shard, rows));
    float* const data = Data<float>(shard);
    const int64_t step = (1 << 20) / width + 1;
    Threads(context)((rows + step - 1) / step, [&](int64_t task) {
      for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) {
        uniform.Fill(layout[2] + row * layout[3], width, data + row * width);
      }
    });
    context->set_output(0, shard);
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseNewShard").Device(tf::DEVICE_CPU), NewShardOp);

REGISTER_OP("KseReserve").Input("rows: int64").Input("fill: Element").Attr("Element: {float, int64}")
    .KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

template <typename Element>
class ReserveOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    tf::Tensor* matrix;
    TF_RETURN_IF_ERROR(variables.Next(context->input(1).dtype(), 2, &matrix));
    const int64_t rows = context->input(0).scalar<int64_t>()(), before = matrix->NumElements();
    if (rows <= matrix->dim_size(0)) return absl::OkStatus();
    TF_RETURN_IF_ERROR(GrowRows(matrix, rows));
    std::fill(Data<Element>(*matrix) + before, Data<Element>(*matrix) + matrix->NumElements(),
              context->input(1).scalar<Element>()());
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseReserve").Device(tf::DEVICE_CPU).TypeConstraint<float>("Element"),
                        ReserveOp<float>);
REGISTER_KERNEL_BUILDER(Name("KseReserve").Device(tf::DEVICE_CPU).TypeConstraint<int64_t>("Element"),
                        ReserveOp<int64_t>);

// The variables of one dynamic table's index: its slots, its size, and the key at each address.
struct KeyIndex {
  tf::Tensor *slots, *size, *keys;

  Status Take(Variables* variables) {
    TF_RETURN_IF_ERROR(variables->Next(tf::DT_INT64, 2, &slots));
    TF_RETURN_IF_ERROR(variables->Next(tf::DT_INT64, 0, &size));
    TF_RETURN_IF_ERROR(variables->Next(tf::DT_INT64, 2, &keys));
    return Require(count() >= 0 && count() <= keys->NumElements(), "The index lacks keys.");
  }
  int64_t& count() const { return *Data<int64_t>(*size); }
  Index view() const { return {Data<Index::Slot>(*slots), slots->dim_size(0)}; }

  // Frees the old slots first, so that two sets are never held at once.
  Status Rebuild(int64_t room) {
    *slots = EmptyMatrix(tf::DT_INT64, 2);
    TF_RETURN_IF_ERROR(GrowRows(slots, Index::CapacityFor(room)));
    view().Fill(Data<int64_t>(*keys), count());
    return absl::OkStatus();
  }

  // Gives the keys whose address is still negative the next free addresses.
  Status Insert(const int64_t* wanted, int64_t wanted_count, int64_t missing, int64_t* addresses) {
    if (!Index::Holds(view().capacity, count() + missing)) {
      TF_RETURN_IF_ERROR(Rebuild(count() + missing));
    }
    if (keys->dim_size(0) < count() + missing) TF_RETURN_IF_ERROR(GrowRows(keys, count() + missing));
    const Index index = view();
    for (int64_t i = 0; i < wanted_count; ++i) {
      if (addresses[i] >= 0) continue;
      Index::Slot& slot = index.Probe(wanted[i]);
      if (!slot.number) {
        Data<int64_t>(*keys)[count()] = wanted[i];
        slot = {wanted[i], ++count()};
      }
      addresses[i] = slot.number - 1;
    }
    return absl::OkStatus();
  }
};

REGISTER_OP("KseReindex").KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class ReindexOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    KeyIndex index;
    TF_RETURN_IF_ERROR(index.Take(&variables));
    return index.Rebuild(index.count());
  }
};
REGISTER_KERNEL_BUILDER(Name("KseReindex").Device(tf::DEVICE_CPU), ReindexOp);

// Each table appears once, with its KeyIndex and, where its width is not 0, its seed and its rows.
REGISTER_OP("KseFindRows").Input("keys: tables * int64").Attr("tables: int >= 1").KSE_VARIABLES
    .Attr("create: bool").Attr("widths: list(int)").Attr("offsets: list(float)")
    .Attr("scales: list(float)").Output("addresses: tables * int64").KSE_UNKNOWN_SHAPES;

class FindRowsOp : public Kernel {
 public:
  explicit FindRowsOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), create_(Attribute<bool>(construction, "create")),
        widths_(Attribute<Integers>(construction, "widths")),
        offsets_(Attribute<std::vector<float>>(construction, "offsets")),
        scales_(Attribute<std::vector<float>>(construction, "scales")) {}

 private:
  struct Table {
    KeyIndex index;
    tf::Tensor *seed = nullptr, *rows = nullptr;
    int64_t* addresses;
    Status status;
  };

  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/create_));
    std::vector<Table> tables(num_outputs());
    for (int i = 0; i < num_outputs(); ++i) {
      TF_RETURN_IF_ERROR(tables[i].index.Take(&variables));
      if (widths_.at(i)) {
        TF_RETURN_IF_ERROR(variables.Next(tf::DT_INT64, 0, &tables[i].seed));
        TF_RETURN_IF_ERROR(variables.Next(tf::DT_FLOAT, 2, &tables[i].rows));
      }
      TF_RETURN_IF_ERROR(Allocate(context, i, context->input(i).shape(), &tables[i].addresses));
    }
    Threads(context)(tables.size(), [&](int64_t i) {
      tables[i].status = Find(i, context->input(i), &tables[i]);
    });
    for (const Table& table : tables) TF_RETURN_IF_ERROR(table.status);
    return absl::OkStatus();
  }

  Status Find(int64_t number, const tf::Tensor& wanted, Table* table) const {
    KeyIndex& index = table->index;
    const int64_t* const keys = Data<int64_t>(wanted);
    const int64_t count = wanted.NumElements(), before = index.count();
    const int64_t missing = index.view().Find(keys, count, table->addresses);
    if (!create_ || !missing) return absl::OkStatus();
    TF_RETURN_IF_ERROR(index.Insert(keys, count, missing, table->addresses));
    if (!table->rows) return absl::OkStatus();
    if (table->rows->dim_size(0) < index.count()) {
      TF_RETURN_IF_ERROR(GrowRows(table->rows, index.count()));
    }
    const Uniform uniform{*Data<uint64_t>(*table->seed), offsets_.at(number), scales_.at(number)};
    const int64_t width = table->rows->dim_size(1);
    for (int64_t address = before; address < index.count(); ++address) {
      uniform.Fill(Data<int64_t>(*index.keys)[address], width,
                   Data<float>(*table->rows) + address * width);
    }
    return absl::OkStatus();
  }

  const bool create_;
  const Integers widths_;
  const std::vector<float> offsets_, scales_;
};
REGISTER_KERNEL_BUILDER(Name("KseFindRows").Device(tf::DEVICE_CPU), FindRowsOp);

}  // namespace kse
