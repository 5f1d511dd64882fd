#include "tools/driver/train/dataset.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "runtime/execute/tensor_file.h"
#include "runtime/io/checksum.h"
#include "runtime/io/npy.h"
#include "runtime/io/safetensors.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/memory/host_storage.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Column = Dataset::Column;

// Data of another type than its input's is converted this many elements at a time.
constexpr std::int64_t kStagedElements = 1 << 16;
// The order of the samples takes 16 bytes for each, beside the budget.
constexpr std::int64_t kMaxSamples = std::int64_t{1} << 30;

std::vector<Column> columns_in(const std::string& source) {
  if (!source.ends_with(".npy") && !source.ends_with(".npz")) {
    const auto file = std::make_shared<const InputFile>(source);
    const SafetensorsReader reader(source);
    std::vector<Column> columns;
    for (const TensorEntry& entry : reader.entries()) columns.push_back({file, entry});
    return columns;
  }
  std::error_code ignored;
  const std::size_t equals = source.find('=');
  const bool named = equals != std::string::npos && !std::filesystem::exists(source, ignored);
  const auto file = std::make_shared<const InputFile>(named ? source.substr(equals + 1) : source);
  TensorEntry entry = read_npy_header(*file);
  if (named) entry.name = source.substr(0, equals);
  return {{file, entry}};
}

Column column_for(const InputInfo& input, const std::vector<Column>& found) {
  const auto matches = [&](const Column& column) { return column.entry.name == input.name; };
  const auto count = std::ranges::count_if(found, matches);
  if (count > 1) fail("the data has '", input.name, "' more than once");
  if (count == 0) {
    std::string names;
    for (const Column& column : found)
      names += concat(names.empty() ? "" : ", ", column.entry.name);
    fail("the data has no '", input.name, "'. It has: ", names, ". Name an array with ", input.name,
         "=FILE.npy.");
  }
  Column column = *std::ranges::find_if(found, matches);
  column.dtype = input.dtype;
  column.per_sample = !input.shape.empty() && input.shape[0] < 0;
  if (column.entry.shape.size() != input.shape.size()) {
    fail("'", input.name, "' has the shape ", at::IntArrayRef(column.entry.shape),
         ", and the plan takes ", input.shape.size(), " dimensions");
  }
  const at::ScalarType stored = scalar_type_of(column.entry.dtype);
  if (!at::isFloatingType(input.dtype) && at::promoteTypes(stored, input.dtype) != input.dtype) {
    fail("'", input.name, "' is ", column.entry.dtype, ", and the plan's ", dtype_of(input.dtype),
         " cannot hold all such values");
  }
  return column;
}

at::Tensor make_batch(const std::vector<std::int64_t>& shape, const Column& column,
                      const std::string& folder) {
  const std::int64_t bytes = checked_bytes(column.entry.name, dtype_of(column.dtype), shape);
  if (folder.empty() || bytes < HostBytes::kSlab) return at::empty(shape, column.dtype);
  return at::empty({0}, column.dtype).set_(file_storage(folder, bytes), 0, shape);
}

/// Fills the flat tensor `into` with the column's elements from `first` on.
void read_elements(const Column& column, std::int64_t first, const at::Tensor& into) {
  std::int64_t offset = column.entry.offset + (first * element_bytes(column.entry.dtype));
  const auto read = [&](std::span<std::byte> part) {
    column.file->read(std::exchange(offset, offset + std::ssize(part)), part);
  };
  const at::ScalarType stored = scalar_type_of(column.entry.dtype);
  if (stored == column.dtype) {
    visit_memory(into, read);
    return;
  }
  for (std::int64_t done = 0; done < into.numel(); done += kStagedElements) {
    const at::Tensor staged = at::empty({std::min(kStagedElements, into.numel() - done)}, stored);
    read(memory_of(staged));
    visit_memory(into.narrow(0, done, staged.numel()).copy_(staged), [](std::span<std::byte>) {});
  }
}

void read_rows(const Column& column, std::span<const std::int64_t> rows, const at::Tensor& into) {
  if (rows.empty()) return;
  const std::int64_t row_elements = into.numel() / std::ssize(rows);
  for (std::int64_t start = 0, end = 1; start < std::ssize(rows); start = end++) {
    while (end < std::ssize(rows) && rows[end] == rows[end - 1] + 1) ++end;
    read_elements(column, rows[start] * row_elements,
                  into.narrow(0, start * row_elements, (end - start) * row_elements));
  }
}

}  // namespace

Dataset::Dataset(const std::vector<std::string>& sources, const std::vector<InputInfo>& inputs,
                 std::string spill_folder)
    : spill_folder_(std::move(spill_folder)) {
  std::vector<Column> found;
  for (const std::string& source : sources)
    std::ranges::move(columns_in(source), std::back_inserter(found));
  for (const InputInfo& input : inputs) columns_.push_back(column_for(input, found));

  const auto first = std::ranges::find_if(columns_, &Column::per_sample);
  if (first == columns_.end())
    fail("the plan's batch size is fixed. Export the model with a dynamic first axis.");
  size_ = first->entry.shape[0];
  if (size_ < 1 || size_ > kMaxSamples) {
    fail("'", first->entry.name, "' has ", size_, " samples, and it must have from 1 to ",
         kMaxSamples);
  }
  for (const Column& column : columns_) {
    if (column.per_sample && column.entry.shape[0] != size_) {
      fail("'", first->entry.name, "' has ", size_, " samples, but '", column.entry.name, "' has ",
           column.entry.shape[0]);
    }
  }
}

NamedShapes Dataset::shapes(std::int64_t rows) const {
  NamedShapes shapes;
  for (const Column& column : columns_) {
    auto& shape = shapes[column.entry.name] = column.entry.shape;
    if (column.per_sample) shape[0] = rows;
  }
  return shapes;
}

NamedTensors Dataset::batch(std::span<const std::int64_t> rows) const {
  const NamedShapes sizes = shapes(std::ssize(rows));
  NamedTensors batch;
  for (const Column& column : columns_) {
    const at::Tensor tensor = make_batch(sizes.at(column.entry.name), column, spill_folder_);
    if (column.per_sample) {
      read_rows(column, rows, tensor.view(-1));
    } else {
      read_elements(column, 0, tensor.view(-1));
    }
    batch[column.entry.name] = tensor;
  }
  return batch;
}

std::string Dataset::describe() const {
  std::string text;
  for (const Column& column : columns_) {
    text += concat(column.entry.name, " ", column.entry.dtype, at::IntArrayRef(column.entry.shape),
                   ", ");
  }
  return text;
}

std::string Dataset::fingerprint() const {
  Checksum sum;
  for (const Column& column : columns_)
    sum.add_field(checksum_of(*column.file, column.entry.offset, column.entry.bytes));
  return describe() + "checksum " + sum.text();
}

}  // namespace koila
