#include "tools/driver/data/column.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <iomanip>
#include <utility>

#include "runtime/execute/tensor_file.h"
#include "runtime/io/checksum.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/memory/host_storage.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using NumberKind = NumberType::Kind;

// Data of another type than its input's is converted this many elements at a time.
constexpr std::int64_t kStagedElements = 1 << 16;

/// Labels come as [N] and as [N, 1], and so do the inputs that take them.
std::vector<std::int64_t> shape_for(const InputInfo& input, const Shard& shard) {
  std::vector<std::int64_t> shape = shard.array.shape;
  const std::size_t rank = input.shape.size();
  while (shape.size() > rank && shape.back() == 1) shape.pop_back();
  while (!shape.empty() && shape.size() < rank && input.shape[shape.size()] == 1)
    shape.push_back(1);
  if (shape.size() != rank) {
    fail("'", input.name, "' has the shape ", at::IntArrayRef(shard.array.shape), " in ",
         shard.source.string(), ", and the plan takes ", rank, " dimensions");
  }
  return shape;
}

bool is_float(const NumberType& type) {
  return type.kind == NumberKind::floating || type.kind == NumberKind::bfloat;
}

/// A floating type may round them.
bool holds_all(const NumberType& type, const NumberType& stored) {
  if (is_float(type)) {
    const bool is_half = type.kind == NumberKind::floating && type.bytes == 2;
    return (stored.kind == type.kind && stored.bytes == type.bytes) || stored.bytes < type.bytes ||
           (!is_float(stored) && !is_half);
  }
  if (stored.kind == type.kind) return stored.bytes <= type.bytes;
  return stored.kind == NumberKind::boolean ||
         (stored.kind == NumberKind::unsigned_integer && stored.bytes < type.bytes);
}

/// In a type of ATen's that holds them, with `long double` rounded to `double`.
at::Tensor read_stored(const Shard& shard, std::int64_t first, std::int64_t count) {
  const NumberType type = shard.array.type;
  const at::Tensor stored = at::empty({count * type.bytes}, at::kByte);
  const std::span<std::byte> bytes = memory_of(stored);
  shard.file->read(shard.array.offset + (first * type.bytes), bytes);
  for (std::int64_t i = 0; type.big_endian && i < count; ++i)
    std::ranges::reverse(bytes.subspan(i * type.bytes, type.bytes));
  for (const at::ScalarType own : kScalarTypes) {
    if (number_type(dtype_of(own)) == NumberType{type.kind, type.bytes}) return stored.view(own);
  }
  if (type.kind == NumberKind::unsigned_integer)
    return stored.view(type.bytes == 2 ? at::kUInt16 : type.bytes == 4 ? at::kUInt32 : at::kUInt64);
  at::Tensor rounded = at::empty({count}, at::kDouble);
  std::copy_n(static_cast<const long double*>(stored.const_data_ptr()), count,
              rounded.mutable_data_ptr<double>());
  return rounded;
}

std::int64_t first_true(const at::Tensor& mask) {
  return mask.view(-1).view(at::kByte).argmax().item<std::int64_t>();
}

}  // namespace

Column::Column(InputInfo input, std::vector<Shard> shards)
    : input_(std::move(input)), shards_(std::move(shards)), shape_(shape_for(input_, shards_[0])) {
  const auto contents = [](const Shard& shard) {
    return concat(shard.array.type,
                  checksum_of(*shard.file, shard.array.offset, shard.array.bytes()));
  };
  if (shards_.size() > 1) require_batch_first(input_);
  const Shard& first = shards_[0];
  std::int64_t rows = 0;
  for (const Shard& shard : shards_) {
    std::vector<std::int64_t> shape = shape_for(input_, shard);
    const std::int64_t elements = shard.array.bytes() / shard.array.type.bytes;
    if (per_sample() && __builtin_add_overflow(rows, std::exchange(shape[0], shape_[0]), &rows))
      fail("'", name(), "' has too many rows");
    if (shape != shape_) {
      fail("'", name(), "' has the shape ", at::IntArrayRef(first.array.shape), " in ",
           first.source.string(), ", but ", at::IntArrayRef(shard.array.shape), " in ",
           shard.source.string(), ". Pad them to one size");
    }
    if (!per_sample() && &shard != &first && contents(shard) != contents(first)) {
      fail("'", name(), "' differs between ", first.source.string(), " and ", shard.source.string(),
           ", and the plan fixes its first size. Give it once, or export that axis as dynamic");
    }
    starts_.push_back(starts_.back() + elements);
  }
  if (per_sample()) {
    shape_[0] = rows;
  } else {
    shards_.resize(1);
    starts_.resize(2);
  }
  if (!shape_.empty()) row_elements_ = c10::multiply_integers(shape_.begin() + 1, shape_.end());
}

at::Tensor Column::rows(std::span<const std::int64_t> rows, const std::string& folder) const {
  std::vector<std::int64_t> shape = shape_;
  shape[0] = std::ssize(rows);
  at::Tensor batch = make(shape, folder);
  const at::Tensor flat = batch.view(-1);
  for (std::int64_t start = 0, end = 1; start < std::ssize(rows); start = end++) {
    while (end < std::ssize(rows) && rows[end] == rows[end - 1] + 1) ++end;
    read(rows[start] * row_elements_, flat.slice(0, start * row_elements_, end * row_elements_));
  }
  return batch;
}

at::Tensor Column::whole(const std::string& folder) const {
  const Shard& shard = shards_[0];
  const StoredArray& array = shard.array;
  if (shards_.size() == 1 && shard.mapped && array.type == number_type(dtype_of(input_.dtype)) &&
      array.bytes() > 0 && array.offset % array.type.bytes == 0) {
    if (std::cmp_greater(array.offset + array.bytes(), shard.mapped->bytes().size()))
      fail(shard.source.string(), " changed while it was being read");
    auto* data = const_cast<std::byte*>(shard.mapped->bytes().data()) + array.offset;
    return at::empty({0}, input_.dtype)
        .set_(mapped_storage({data, data + array.bytes()}, shard.mapped), 0, shape_);
  }
  at::Tensor all = make(shape_, folder);
  read(0, all.view(-1));
  return all;
}

void Column::check_values() const {
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    if (holds_all(number_type(dtype_of(input_.dtype)), shards_[i].array.type)) continue;
    for (std::int64_t first = starts_[i]; first < starts_[i + 1]; first += kStagedElements)
      read(first, at::empty({std::min(kStagedElements, starts_[i + 1] - first)}, input_.dtype));
  }
}

std::string Column::place_of(std::int64_t row) const {
  const std::size_t shard = shard_of(row * row_elements_);
  return concat("row ", row - (starts_[shard] / row_elements_), " of ",
                shards_[shard].source.string());
}

std::size_t Column::shard_of(std::int64_t element) const {
  return std::ranges::upper_bound(starts_, element) - starts_.begin() - 1;
}

at::Tensor Column::make(const std::vector<std::int64_t>& shape, const std::string& folder) const {
  const std::int64_t bytes = checked_bytes(name(), element_bytes(dtype_of(input_.dtype)), shape);
  if (folder.empty() || bytes < HostBytes::kSlab) return at::empty(shape, input_.dtype);
  return at::empty({0}, input_.dtype).set_(file_storage(folder, bytes), 0, shape);
}

void Column::read(std::int64_t first, const at::Tensor& into) const {
  const NumberType type = number_type(dtype_of(input_.dtype));
  for (std::int64_t done = 0, count = 0; done < into.numel(); done += count) {
    const std::size_t i = shard_of(first + done);
    const Shard& shard = shards_[i];
    const std::int64_t start = first + done - starts_[i];
    count = std::min(into.numel() - done, starts_[i + 1] - first - done);
    if (shard.array.type == type) {
      std::int64_t offset = shard.array.offset + (start * type.bytes);
      visit_memory(into.narrow(0, done, count), [&](std::span<std::byte> part) {
        shard.file->read(std::exchange(offset, offset + std::ssize(part)), part);
      });
      continue;
    }
    count = std::min(count, kStagedElements);
    const at::Tensor stored = read_stored(shard, start, count);
    const at::Tensor converted = into.narrow(0, done, count).copy_(stored);
    if (!holds_all(type, shard.array.type)) check_exact(stored, converted, first + done);
    visit_memory(converted, [](std::span<std::byte>) {});  // which evicts it
  }
}

void Column::check_exact(const at::Tensor& stored, const at::Tensor& converted,
                         std::int64_t first) const {
  // A conversion that loses anything cuts a fraction off, or else moves the number far.
  const at::Tensor values = stored.to(at::kDouble);
  const bool rounds = converted.is_floating_point();
  const at::Tensor differs = rounds ? converted.isinf().logical_and(values.isfinite())
                                    : values.ne(converted.to(at::kDouble));
  if (!differs.any().item<bool>()) return;
  const std::int64_t at = first_true(differs);
  fail("'", name(), "' has ", std::setprecision(stored.element_size() > 4 ? 17 : 10),
       values[at].item<double>(), " in ", place_of((first + at) / row_elements_),
       ", and the plan takes ", rounds ? "" : "whole ", "numbers that fit ", dtype_of(input_.dtype),
       ". Correct or remove that row. The first row is 0");
}

void require_batch_first(const InputInfo& input) {
  if (input.batch_axis == 0) return;
  fail("'", input.name, "' has its batch on axis ", input.batch_axis,
       ", and data is read along axis 0. Export the model with the batch first. If that axis is "
       "not the batch, compile with --batch-axis ",
       input.name, "=0 or ", input.name, "=none");
}

void check_paired(const Column& a, const Column& b) {
  const bool paired = a.shards().size() == b.shards().size();
  for (std::size_t i = 0; paired && i < a.shards().size(); ++i) {
    const Shard& one = a.shards()[i];
    const Shard& other = b.shards()[i];
    if (one.array.shape[0] == other.array.shape[0]) continue;
    fail("'", a.name(), "' has ", one.array.shape[0], " samples in ", one.source.string(),
         ", but '", b.name(), "' has ", other.array.shape[0], " in ", other.source.string());
  }
}

void fail_with_rows(const IndexError& error, std::span<const Column> columns,
                    const NamedTensors& batch, std::span<const std::int64_t> rows) {
  std::string places;
  for (const Column& column : columns) {
    const at::Tensor& values = batch.at(column.name());
    if (values.is_floating_point() || !column.per_sample()) continue;
    const at::Tensor found = values.to(at::kLong).eq(error.index());
    if (!found.any().item<bool>()) continue;
    const std::int64_t row = first_true(found) / found[0].numel();
    places += concat(". '", column.name(), "' has ", error.index(), " in ",
                     column.place_of(rows.empty() ? row : rows[row]));
  }
  fail(error.what(), places, places.empty() ? "" : ". The first row is 0");
}

}  // namespace koila
