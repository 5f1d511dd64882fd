#pragma once

#include <span>
#include <string>
#include <vector>

#include "koila/runner.h"
#include "runtime/support/index_error.h"
#include "tools/driver/data/unpack.h"

namespace koila {

/// One input's data on disk, as the plan takes it. Its rows are those of its shards, end to end.
/// A value that the input's type does not hold exactly is refused, unless that type is floating.
class Column {
 public:
  Column(InputInfo input, std::vector<Shard> shards);

  [[nodiscard]] const std::string& name() const { return input_.name; }
  [[nodiscard]] const std::vector<Shard>& shards() const { return shards_; }
  [[nodiscard]] const std::vector<std::int64_t>& shape() const { return shape_; }
  /// False if the plan fixes its first size. Each shard then holds all of it.
  [[nodiscard]] bool per_sample() const { return !shape_.empty() && input_.shape[0] < 0; }

  /// Given a folder, a large result lies in a file there, so that it can stream.
  [[nodiscard]] at::Tensor rows(std::span<const std::int64_t> rows,
                                const std::string& folder) const;
  /// The same, but it is a read-only view of a mapped file where that needs no conversion.
  [[nodiscard]] at::Tensor whole(const std::string& folder) const;
  /// Refuses now what a later read would.
  void check_values() const;
  /// "row 7 of labels.npy"
  [[nodiscard]] std::string place_of(std::int64_t row) const;

 private:
  [[nodiscard]] std::size_t shard_of(std::int64_t element) const;
  [[nodiscard]] at::Tensor make(const std::vector<std::int64_t>& shape,
                                const std::string& folder) const;
  /// Fills the flat tensor `into` with the elements from `first` on.
  void read(std::int64_t first, const at::Tensor& into) const;
  void check_exact(const at::Tensor& stored, const at::Tensor& converted, std::int64_t first) const;

  InputInfo input_;
  std::vector<Shard> shards_;
  std::vector<std::int64_t> shape_;
  std::vector<std::int64_t> starts_{0};  // each shard's first element, and the end
  std::int64_t row_elements_ = 1;
};

/// Rows are drawn and joined along the first axis, which for another layout would mix up a sample.
void require_batch_first(const InputInfo& input);
/// Shards that come in pairs must match, or each later sample would get another's label.
void check_paired(const Column& a, const Column& b);

/// Throws `error` again, with the rows in which the batch has its index. `rows` gives the row of
/// the columns for each of the batch's, and is empty if the batch is all of them.
[[noreturn]] void fail_with_rows(const IndexError& error, std::span<const Column> columns,
                                 const NamedTensors& batch, std::span<const std::int64_t> rows);

}  // namespace koila
