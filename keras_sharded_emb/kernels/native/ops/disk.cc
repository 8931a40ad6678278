// Ops on one table on disk, other than its lookups and updates. kernels/native/disk.py calls them.
#include "sources.h"

namespace kse {

// Makes a table on disk in an empty file, and puts it in a holder. `numbers` are the file's
// descriptor, the width, the Format, a segment's bytes, the number of rows, the patience, and then
// those of a RowIdsSpec.
REGISTER_OP("KseOpenDisk")
    .Input("numbers: int64")
    .Input("owner: string")
    .Input("offset: float")
    .Input("scale: float")
    .KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class OpenDiskOp : public Kernel {
  using Kernel::Kernel;
  Status Run(tf::OpKernelContext* context) override {
    Variables variables;
    tf::Tensor* holder;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/true));
    TF_RETURN_IF_ERROR(variables.NextHolder(&holder));
    const Integers numbers = IntegersOf(context->input(0));
    const int descriptor = numbers.at(0);
    const int64_t width = numbers.at(1);
    const auto format = static_cast<Format>(numbers.at(2));
    const int64_t segment_bytes = numbers.at(3);
    const int64_t rows = numbers.at(4);
    auto id_numbers = numbers.begin() + 6;
    const std::string owner = context->input(1).scalar<tf::tstring>()();
    const float offset = *Data<float>(context->input(2));
    const float scale = *Data<float>(context->input(3));
    std::shared_ptr<HeldDisk> held(new HeldDisk{{descriptor, owner, width, format, segment_bytes},
                                                format,
                                                RowIdsSpec::Read(&id_numbers),
                                                offset,
                                                scale,
                                                rows});
    held->table.patience = numbers.at(5);
    Hold(holder, std::move(held));
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseOpenDisk").Device(tf::DEVICE_CPU), OpenDiskOp);

// The base of ops whose variables are those of one table on disk.
class DiskKernel : public Kernel {
 public:
  using Kernel::Kernel;

 protected:
  // Returns body(disk, table), which it calls with the variables and the table locked.
  template <typename Body>
  static Status Locked(tf::OpKernelContext* context, Body&& body) {
    Variables variables;
    DiskAccess disk;
    TF_RETURN_IF_ERROR(variables.Lock(context, /*writing=*/false));
    TF_RETURN_IF_ERROR(disk.Take(&variables));
    const std::lock_guard<std::mutex> lock(disk.held->table.mutex);
    return body(disk, disk.held->table);
  }
};

// Sets a table's budget of memory and its slots. Each slot has an id, a width and a fill.
REGISTER_OP("KseArrangeDisk")
    .Input("budget: int64")
    .Input("ids: int64")
    .Input("widths: int64")
    .Input("fills: float")
    .KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class ArrangeDiskOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    const Integers ids = IntegersOf(context->input(1)), widths = IntegersOf(context->input(2));
    std::vector<RecordLayout::Column> slots;
    for (size_t i = 0; i < ids.size(); ++i) {
      slots.push_back({ids[i], 4 * widths.at(i), Data<float>(context->input(3))[i]});
    }
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      table.Arrange(*Data<int64_t>(context->input(0)), std::move(slots));
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseArrangeDisk").Device(tf::DEVICE_CPU), ArrangeDiskOp);

// Returns whether each row was ever written, and its values in the columns with the ids in
// `columns`. It leaves the cache as it is. With no columns, nothing is read from the disk.
REGISTER_OP("KseReadDisk")
    .Input("addresses: int64")
    .Input("columns: int64")
    .KSE_VARIABLES.Attr("types: list(type) >= 0")
    .Output("written: bool")
    .Output("values: types")
    .KSE_UNKNOWN_SHAPES;

class ReadDiskOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    const int64_t* const addresses = Data<int64_t>(context->input(0));
    const int64_t count = context->input(1).NumElements() ? context->input(0).NumElements() : 0;
    UncachedRecords early;
    TF_RETURN_IF_ERROR(Locked(context, [&](const DiskAccess& disk, DiskTable& table) {
      early = table.FetchUncached(addresses, count, {});
      return early.fetched.fetches.empty() ? Output(context, disk, early) : absl::OkStatus();
    }));
    if (early.fetched.fetches.empty()) return absl::OkStatus();
    // Without the locks, so that a background save does not hold up the steps.
    for (const auto& fetch : early.fetched.fetches) fetch->Wait();
    return Locked(context, [&](const DiskAccess& disk, DiskTable& table) {
      return Output(context, disk, table.FetchUncached(addresses, count, early.fetched));
    });
  }

  // Fills the op's outputs. The table is locked, and has been since `found` was made.
  Status Output(tf::OpKernelContext* context, const DiskAccess& disk,
                const UncachedRecords& found) const {
    const DiskTable& table = disk.held->table;
    const int64_t* const addresses = Data<int64_t>(context->input(0));
    const int64_t count = context->input(0).NumElements();
    bool* written;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {count}, &written));
    const auto is_inside = [&](int64_t address) { return address < disk.origin.limit; };
    TF_RETURN_IF_ERROR(Require(std::all_of(addresses, addresses + count, is_inside), kBeyondTable));
    for (int64_t i = 0; i < count; ++i) written[i] = table.IsWritten(addresses[i]);
    std::vector<std::pair<size_t, char*>> targets;
    for (const int64_t id : IntegersOf(context->input(1))) {
      const int output = 1 + targets.size();
      size_t index;
      char* values;
      TF_RETURN_IF_ERROR(disk.FindColumn(id, &index));
      const int64_t width = table.columns()[index].bytes / tf::DataTypeSize(output_type(output));
      TF_RETURN_IF_ERROR(Allocate(context, output, {count, width}, &values));
      targets.push_back({index, values});
    }
    table.Read(addresses, found, disk.origin, targets);
    return absl::OkStatus();
  }
};
REGISTER_KERNEL_BUILDER(Name("KseReadDisk").Device(tf::DEVICE_CPU), ReadDiskOp);

// Starts to read `count` segments of the file, from number `first` on, into the window `id`.
REGISTER_OP("KseStartDiskWindow")
    .Input("id: int64")
    .Input("first: int64")
    .Input("count: int64")
    .KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class StartDiskWindowOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    const int64_t id = *Data<int64_t>(context->input(0));
    const int64_t first = *Data<int64_t>(context->input(1));
    const int64_t count = *Data<int64_t>(context->input(2));
    TF_RETURN_IF_ERROR(Require(first >= 0 && count >= 0, "Expected a range of segments."));
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      table.log.StartWindow(id, first, count);
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseStartDiskWindow").Device(tf::DEVICE_CPU), StartDiskWindowOp);

// Waits for a window, and returns the addresses of the rows that KseReadDisk now finds in it.
REGISTER_OP("KseListDiskWindow")
    .Input("id: int64")
    .KSE_VARIABLES.Output("addresses: int64")
    .KSE_UNKNOWN_SHAPES;

class ListDiskWindowOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    const int64_t id = *Data<int64_t>(context->input(0));
    std::shared_ptr<const Window> window;
    TF_RETURN_IF_ERROR(Locked(context, [&](const DiskAccess&, DiskTable& table) {
      window = table.log.WindowOf(id);
      return absl::OkStatus();
    }));
    // Without the locks, so that a background save does not hold up the steps.
    window->Wait();
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      const Integers addresses = table.ListWindow(id);
      int64_t* output;
      TF_RETURN_IF_ERROR(Allocate(context, 0, {int64_t(addresses.size())}, &output));
      std::copy(addresses.begin(), addresses.end(), output);
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseListDiskWindow").Device(tf::DEVICE_CPU), ListDiskWindowOp);

// Frees a window.
REGISTER_OP("KseDropDiskWindow").Input("id: int64").KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class DropDiskWindowOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      table.log.DropWindow(*Data<int64_t>(context->input(0)));
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseDropDiskWindow").Device(tf::DEVICE_CPU), DropDiskWindowOp);

// Sets the rows at distinct addresses, in the columns with the ids in `columns`.
REGISTER_OP("KseWriteDisk")
    .Input("addresses: int64")
    .Input("columns: int64")
    .Attr("types: list(type)")
    .Input("values: types")
    .KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class WriteDiskOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    const int64_t count = context->input(0).NumElements();
    return Locked(context, [&](const DiskAccess& disk, DiskTable& table) {
      std::vector<std::pair<size_t, const char*>> values;
      for (const int64_t id : IntegersOf(context->input(1))) {
        const tf::Tensor& given = context->input(2 + values.size());
        size_t index;
        TF_RETURN_IF_ERROR(disk.FindColumn(id, &index));
        TF_RETURN_IF_ERROR(
            Require(int64_t(BytesOf(given)) == count * table.columns()[index].bytes,
                    "Expected a row for each address."));
        values.push_back({index, Data<char>(given)});
      }
      const int64_t* const addresses = Data<int64_t>(context->input(0));
      return Require(table.Write(addresses, count, disk.origin, values), kBeyondTable);
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseWriteDisk").Device(tf::DEVICE_CPU), WriteDiskOp);

// Starts to read the rows that a coming lookup will miss.
REGISTER_OP("KsePrefetchDisk").Input("addresses: int64").KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class PrefetchDiskOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      table.Prefetch(Data<int64_t>(context->input(0)), context->input(0).NumElements());
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KsePrefetchDisk").Device(tf::DEVICE_CPU), PrefetchDiskOp);

// Deletes the rows at `removed`, and moves those at `movers` to `holes`. `done` is for the ops that
// must not run if this one fails.
REGISTER_OP("KseRemoveFromDisk")
    .Input("removed: int64")
    .Input("movers: int64")
    .Input("holes: int64")
    .KSE_VARIABLES.Output("done: bool")
    .KSE_UNKNOWN_SHAPES;

class RemoveFromDiskOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    const Integers removed = IntegersOf(context->input(0)), movers = IntegersOf(context->input(1));
    TF_RETURN_IF_ERROR(Require(context->input(2).NumElements() == int64_t(movers.size()),
                               "Expected a hole for each row that moves."));
    bool* done;
    TF_RETURN_IF_ERROR(Allocate(context, 0, {}, &done));
    return Locked(context, [&](const DiskAccess& disk, DiskTable& table) {
      *done = table.Remove(removed, movers, Data<int64_t>(context->input(2)), disk.origin);
      return Require(*done, kBeyondTable);
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseRemoveFromDisk").Device(tf::DEVICE_CPU), RemoveFromDiskOp);

// Empties a table's cache and file.
REGISTER_OP("KseClearDisk").KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class ClearDiskOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      table.Clear();
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseClearDisk").Device(tf::DEVICE_CPU), ClearDiskOp);

// Fails if a background write has failed, and fails again when it is retried.
REGISTER_OP("KseCheckDisk").KSE_VARIABLES.KSE_UNKNOWN_SHAPES;

class CheckDiskOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      table.log.CheckWrites();
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseCheckDisk").Device(tf::DEVICE_CPU), CheckDiskOp);

// Returns a table's statistics, in the order of `DiskCounts` in kernels/native/disk.py.
REGISTER_OP("KseDiskCounts").KSE_VARIABLES.Output("counts: int64").KSE_UNKNOWN_SHAPES;

class DiskCountsOp : public DiskKernel {
  using DiskKernel::DiskKernel;
  Status Run(tf::OpKernelContext* context) override {
    return Locked(context, [&](const DiskAccess&, DiskTable& table) {
      const Integers counts = {table.ids,
                               table.missed_ids,
                               table.rows_read,
                               table.rows_prefetched,
                               table.log.bytes_read,
                               table.log.bytes_written,
                               table.log.FileBytes(),
                               table.capacity()};
      int64_t* output;
      TF_RETURN_IF_ERROR(Allocate(context, 0, {int64_t(counts.size())}, &output));
      std::copy(counts.begin(), counts.end(), output);
      return absl::OkStatus();
    });
  }
};
REGISTER_KERNEL_BUILDER(Name("KseDiskCounts").Device(tf::DEVICE_CPU), DiskCountsOp);

}  // namespace kse
