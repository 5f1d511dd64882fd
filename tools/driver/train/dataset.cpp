#include "tools/driver/train/dataset.h"

#include <algorithm>
#include <utility>

#include "runtime/io/checksum.h"
#include "runtime/support/fail.h"
#include "tools/driver/data/data_files.h"

namespace koila {
namespace {

// The order of the samples takes 16 bytes for each, beside the budget.
constexpr std::int64_t kMaxSamples = std::int64_t{1} << 30;

[[noreturn]] void fail_without(const std::string& input, const DataFiles& files) {
  constexpr std::size_t kLongestList = 500;
  std::string names;
  for (const std::string& name : files.names()) names += concat(names.empty() ? "" : ", ", name);
  if (names.size() > kLongestList) names.replace(kLongestList, std::string::npos, "..");
  fail("the data has no '", input, "'. It has: ", names, ". Name an array with ", input,
       "=FILE.npy.");
}

}  // namespace

Dataset::Dataset(const std::vector<std::string>& sources, const std::vector<InputInfo>& inputs,
                 std::string spill_folder)
    : spill_folder_(std::move(spill_folder)) {
  DataFiles files(sources, DataFiles::Use::rows);
  files.name_arrays(inputs);
  ScratchFile scratch(spill_folder_);
  for (const InputInfo& input : inputs) {
    require_batch_first(input);
    std::vector<Shard> shards = files.shards(input.name, scratch);
    if (shards.empty()) fail_without(input.name, files);
    columns_.emplace_back(input, std::move(shards));
  }

  const auto first = std::ranges::find_if(columns_, &Column::per_sample);
  if (first == columns_.end())
    fail("the plan's batch size is fixed. Export the model with a dynamic first axis.");
  size_ = first->shape()[0];
  if (size_ < 1 || size_ > kMaxSamples)
    fail("'", first->name(), "' has ", size_, " samples, and it must have from 1 to ", kMaxSamples);
  for (const Column& column : columns_) {
    if (column.per_sample()) check_paired(*first, column);
    if (column.per_sample() && column.shape()[0] != size_) {
      fail("'", first->name(), "' has ", size_, " samples, but '", column.name(), "' has ",
           column.shape()[0]);
    }
    column.check_values();
  }
}

NamedShapes Dataset::shapes(std::int64_t rows) const {
  NamedShapes shapes;
  for (const Column& column : columns_) {
    auto& shape = shapes[column.name()] = column.shape();
    if (column.per_sample()) shape[0] = rows;
  }
  return shapes;
}

NamedTensors Dataset::batch(std::span<const std::int64_t> rows) const {
  NamedTensors batch;
  for (const Column& column : columns_) {
    batch[column.name()] =
        column.per_sample() ? column.rows(rows, spill_folder_) : column.whole(spill_folder_);
  }
  return batch;
}

StepResult Dataset::step(Runner& runner, const NamedTensors& batch,
                         std::span<const std::int64_t> rows) const try {
  return runner.step(batch);
} catch (const IndexError& error) {
  fail_with_rows(error, columns_, batch, rows);
}

std::string Dataset::describe() const {
  std::string text;
  for (const Column& column : columns_) {
    text += concat(column.name(), " ", column.shards()[0].array.type,
                   at::IntArrayRef(column.shape()), ", ");
  }
  return text;
}

std::string Dataset::fingerprint() const {
  Checksum sum;
  for (const Column& column : columns_) {
    for (const Shard& shard : column.shards())
      sum.add_field(checksum_of(*shard.file, shard.array.offset, shard.array.bytes()));
  }
  return describe() + "checksum " + sum.text();
}

}  // namespace koila
