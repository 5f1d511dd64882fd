#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "koila/runner.h"
#include "tools/driver/data/column.h"

namespace koila {

/// Samples that stay on disk, so there may be more of them than memory. They are read, not mapped,
/// since mapped pages would count against the process's resident size and its address space.
class Dataset {
 public:
  /// The sources are those of DataFiles. Together they hold a tensor for each input. Samples lie
  /// along the first axis; an input whose first size is fixed goes whole into every batch. Given a
  /// folder, a large batch lies in a file there, so it can stream.
  Dataset(const std::vector<std::string>& sources, const std::vector<InputInfo>& inputs,
          std::string spill_folder);

  [[nodiscard]] std::int64_t size() const { return size_; }
  /// In the types that the plan takes.
  [[nodiscard]] NamedTensors batch(std::span<const std::int64_t> rows) const;
  /// The runner's step on that batch. The error for a bad index names its row.
  StepResult step(Runner& runner, const NamedTensors& batch,
                  std::span<const std::int64_t> rows) const;
  [[nodiscard]] NamedShapes shapes(std::int64_t rows) const;
  /// The names, types and shapes.
  [[nodiscard]] std::string describe() const;
  /// Those, and a checksum of every byte, which takes one pass over the files.
  [[nodiscard]] std::string fingerprint() const;

  [[nodiscard]] const std::vector<Column>& columns() const { return columns_; }

 private:
  std::vector<Column> columns_;
  std::string spill_folder_;
  std::int64_t size_ = 0;
};

}  // namespace koila
