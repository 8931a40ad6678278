// Ops that create rows, whole shards at once or a dynamic table's on first sight, and find them.
#include "../core/shared/random.h"
#include "variables.h"

namespace kse {

// Returns a shard of initial rows, in mapped memory. `layout` is the number of rows, their width,
// the first id, the step between ids, and the seed.
REGISTER_OP("KseNewShard")
    .Input("layout: int64")
    .Input("offset: float")
    .Input("scale: float")
    .Attr("dtype: type")
    .Output("shard: dtype")
    .SetIsStateful()
    .KSE_UNKNOWN_SHAPES;

class NewShardOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    TF_RETURN_IF_ERROR(Require(context->input(0).NumElements() == 5, "Expected five numbers."));
    const int64_t* layout = Data<int64_t>(context->input(0));
    const int64_t rows = layout[0], width = layout[1];
    const Uniform uniform{static_cast<uint64_t>(layout[4]), context->input(1).scalar<float>()(),
                          context->input(2).scalar<float>()()};
    Format format;
    TF_RETURN_IF_ERROR(FormatOf(output_type(0), &format));
    tf::Tensor shard(output_type(0), tf::TensorShape({0, width}));
    GrowRows(&shard, rows);
    char* const data = Data<char>(shard);
    const int64_t step = (1 << 20) / width + 1, row_bytes = width * ValueBytes(format);
    Threads(context)((rows + step - 1) / step, [&](int64_t task) {
      for (int64_t row = task * step; row < std::min(rows, (task + 1) * step); ++row) {
        uniform.Fill(layout[2] + row * layout[3], width, format, data + row * row_bytes);
      }
    });
    context->set_output(0, shard);
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseNewShard").Device(tf::DEVICE_CPU), NewShardOp);

// Grows a dynamic table's column to at least `rows` rows, of which the new ones hold `fill`.
REGISTER_OP("KseReserve")
    .Input("rows: int64")
    .Input("fill: Element")
    .Attr("Element: {float, int64, string}")
    .KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

template <typename Element>
class ReserveOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    tf::Tensor* matrix;
    TF_RETURN_IF_ERROR(variables.Next(context->input(1).dtype(), 2, &matrix));
    const int64_t before = matrix->NumElements();
    GrowRows(matrix, context->input(0).scalar<int64_t>()());
    std::fill(Data<Element>(*matrix) + before, Data<Element>(*matrix) + matrix->NumElements(),
              context->input(1).scalar<Element>()());
    return absl::OkStatus();
  }
};
#define KSE_RESERVE(Element)                                                        \
  REGISTER_KERNEL_BUILDER(                                                          \
      Name("KseReserve").Device(tf::DEVICE_CPU).TypeConstraint<Element>("Element"), \
      ReserveOp<Element>)
KSE_RESERVE(float);
KSE_RESERVE(int64_t);
KSE_RESERVE(tf::tstring);

// Updates a dynamic table's index: the keys in `removed` are gone, and the rows at `moved` have
// come from other addresses.
REGISTER_OP("KseReindex")
    .Input("removed: int64")
    .Input("moved: int64")
    .KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class ReindexOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    KeyIndex table;
    TF_RETURN_IF_ERROR(table.Take(&variables));
    Index& index = HeldOrNew<Index>(table.holder);
    if (!table.count()) {
      index = Index();
      return absl::OkStatus();
    }
    Integers keys = IntegersOf(context->input(1));
    for (int64_t& address : keys) {
      TF_RETURN_IF_ERROR(Require(address >= 0 && address < table.count(), kBeyondTable));
      address = Data<int64_t>(*table.keys)[address];
    }
    index.Erase(Data<int64_t>(context->input(0)), context->input(0).NumElements());
    index.Redirect(keys.data(), keys.size(), Data<int64_t>(context->input(1)));
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseReindex").Device(tf::DEVICE_CPU), ReindexOp);

// Returns the addresses of keys in dynamic tables. An unknown key gets -1 or, with `create`, a new
// row. No key is added unless all tables have room.
//
// For each table, `variables` has its KeyIndex; with `has_rows`, its seed and rows; as many other
// columns as `others` says; and with `has_string_keys`, its column of strings. Such a table also
// takes the next of `strings`.
REGISTER_OP("KseFindRows")
    .Input("keys: tables * int64")
    .Attr("tables: int >= 1")
    .Input("strings: with_strings * string")
    .Attr("with_strings: int >= 0")
    .KSE_VARIABLES.Attr("create: bool")
    .Attr("has_rows: list(bool)")
    .Attr("others: list(int)")
    .Attr("has_string_keys: list(bool)")
    .Attr("offsets: list(float)")
    .Attr("scales: list(float)")
    .Output("addresses: tables * int64")
    .KSE_UNKNOWN_SHAPES;

class FindRowsOp : public Kernel {
 public:
  explicit FindRowsOp(tf::OpKernelConstruction* construction)
      : Kernel(construction), create_(Attribute<bool>(construction, "create")),
        has_rows_(Attribute<std::vector<bool>>(construction, "has_rows")),
        has_string_keys_(Attribute<std::vector<bool>>(construction, "has_string_keys")),
        others_(Attribute<Integers>(construction, "others")),
        offsets_(Attribute<std::vector<float>>(construction, "offsets")),
        scales_(Attribute<std::vector<float>>(construction, "scales")) {}

 private:
  // One table's variables and results. `missing` counts the keys that were not found, with repeats.
  struct Table {
    KeyIndex index;
    tf::Tensor *seed = nullptr, *rows = nullptr, *held_strings = nullptr;
    const tf::tstring* strings;
    Format format;
    std::vector<tf::Tensor*> others;
    int64_t* addresses;
    int64_t missing = 0;
  };

  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/create_));
    std::vector<Table> tables(num_outputs());
    for (int i = 0, next_strings = num_outputs(); i < num_outputs(); ++i) {
      Table& table = tables[i];
      TF_RETURN_IF_ERROR(table.index.Take(&variables));
      if (has_rows_.at(i)) {
        TF_RETURN_IF_ERROR(variables.Next(tf::DT_INT64, 0, &table.seed));
        TF_RETURN_IF_ERROR(variables.Next(tf::DT_INVALID, 2, &table.rows));
        TF_RETURN_IF_ERROR(FormatOf(table.rows->dtype(), &table.format));
      }
      table.others.resize(others_.at(i));
      for (auto& other : table.others)
        TF_RETURN_IF_ERROR(variables.Next(tf::DT_INVALID, 2, &other));
      if (has_string_keys_.at(i)) {
        const tf::Tensor& strings = context->input(next_strings++);
        TF_RETURN_IF_ERROR(
            Require(strings.dtype() == tf::DT_STRING && strings.IsSameSize(context->input(i)),
                    "Expected a text for each key."));
        TF_RETURN_IF_ERROR(variables.Next(tf::DT_STRING, 2, &table.held_strings));
        table.strings = Data<tf::tstring>(strings);
        table.others.push_back(table.held_strings);
      }
      TF_RETURN_IF_ERROR(Allocate(context, i, context->input(i).shape(), &table.addresses));
    }
    std::atomic<bool> has_new{false};
    Threads(context)(tables.size(), [&](int64_t i) {
      if (FindAndMakeRoom(context->input(i), &tables[i])) has_new = true;
    });
    Threads(context)(has_new ? tables.size() : 0, [&](int64_t i) {
      if (tables[i].missing) Create(i, context->input(i), tables[i]);
    });
    return absl::OkStatus();
  }

  // Finds the keys' addresses. If some must be created, it allocates their room and returns true.
  bool FindAndMakeRoom(const tf::Tensor& keys, Table* table) const {
    table->missing =
        table->index.index().Find(Data<int64_t>(keys), keys.NumElements(), table->addresses);
    if (!create_ || !table->missing) return false;
    const int64_t held = table->index.count();
    HeldOrNew<Index>(table->index.holder).MakeRoom(held, table->missing);
    MakeRoom(table->index.keys, held + table->missing);
    if (table->rows) MakeRoom(table->rows, held + table->missing);
    for (tf::Tensor* other : table->others) MakeRoom(other, held + table->missing);
    return true;
  }

  // Adds the missing keys to table `number`, with their strings and initial rows.
  void Create(int64_t number, const tf::Tensor& keys, const Table& table) const {
    const KeyIndex& index = table.index;
    const int64_t before = index.count();
    GrowRows(index.keys, before + table.missing);
    int64_t* const by_address = Data<int64_t>(*index.keys);
    HeldOrNew<Index>(index.holder)
        .Insert(Data<int64_t>(keys), keys.NumElements(), table.addresses, by_address,
                &index.count());
    if (table.held_strings) GrowRows(table.held_strings, index.count());
    // New addresses are given out in the order of the keys.
    for (int64_t i = 0, next = before; table.held_strings && next < index.count(); ++i) {
      if (table.addresses[i] != next) continue;
      // Not `=`, which would keep a view of another's memory as a view.
      Data<tf::tstring>(*table.held_strings)[next++].assign(table.strings[i].data(),
                                                            table.strings[i].size());
    }
    if (!table.rows) return;
    GrowRows(table.rows, index.count());
    const Uniform uniform{*Data<uint64_t>(*table.seed), offsets_.at(number), scales_.at(number)};
    const int64_t width = table.rows->dim_size(1), row_bytes = width * ValueBytes(table.format);
    for (int64_t address = before; address < index.count(); ++address) {
      char* const row = Data<char>(*table.rows) + address * row_bytes;
      uniform.Fill(by_address[address], width, table.format, row);
    }
  }

  const bool create_;
  const std::vector<bool> has_rows_, has_string_keys_;
  const Integers others_;
  const std::vector<float> offsets_, scales_;
};
REGISTER_KERNEL_BUILDER(Name("KseFindRows").Device(tf::DEVICE_CPU), FindRowsOp);

// Returns the keys of a dynamic table in some cells, each after its cell's position in `cells`.
// `variables` has the table's KeyIndex.
REGISTER_OP("KseKeysInCells")
    .Input("cells: int64")
    .Input("cell_count: int64")
    .KSE_VARIABLES.Output("found: int64")
    .KSE_UNKNOWN_SHAPES;

class KeysInCellsOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/false));
    KeyIndex table;
    TF_RETURN_IF_ERROR(table.Take(&variables));
    const int64_t cell_count = context->input(1).scalar<int64_t>()();
    TF_RETURN_IF_ERROR(Require(cell_count > 0 && !(cell_count & (cell_count - 1)),
                               "The number of cells is no power of two."));
    const std::vector<Index::KeyInCell> found = table.index().KeysInCells(
        Data<int64_t>(context->input(0)), context->input(0).NumElements(), cell_count);
    Index::KeyInCell* output;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {int64_t(found.size()), 2}, &output));
    std::copy(found.begin(), found.end(), output);
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseKeysInCells").Device(tf::DEVICE_CPU), KeysInCellsOp);

}  // namespace kse
