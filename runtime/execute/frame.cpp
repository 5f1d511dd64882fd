#include "runtime/execute/frame.h"

#include <c10/util/SmallVector.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <utility>

#include "runtime/kernels/tensor_types.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Sizes = c10::SmallVector<std::int64_t, 8>;

Sizes values_of(const Shape& shape, const Bindings& bindings) {
  Sizes values;
  for (const Size& size : shape) {
    values.push_back(size.evaluate(bindings));
  }
  return values;
}

/// Whether a view with no empty dimension stays below `elements`.
bool is_inside(std::int64_t elements, std::int64_t offset, c10::IntArrayRef sizes,
               c10::IntArrayRef strides) {
  std::int64_t last = offset;
  std::int64_t count = 1;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    std::int64_t span = 0;
    if (sizes[i] < 1 || strides[i] < 0 || __builtin_mul_overflow(count, sizes[i], &count) ||
        __builtin_mul_overflow(sizes[i] - 1, strides[i], &span) ||
        __builtin_add_overflow(last, span, &last)) {
      return false;
    }
  }
  return offset >= 0 && last < elements;
}

bool has_strides(const at::Tensor& tensor, c10::IntArrayRef strides) {
  for (std::size_t i = 0; i < strides.size(); ++i) {
    if (tensor.sizes()[i] > 1 && tensor.strides()[i] != strides[i]) {
      return false;
    }
  }
  return true;
}

at::Tensor tensor_in(c10::Storage storage, c10::DispatchKey key, caffe2::TypeMeta type,
                     std::int64_t offset, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::Tensor result =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), type);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

}  // namespace

Frame::Frame(const Program& program, const Schedule& schedule, Bindings bindings, Pool& pool)
    : program_(&program),
      schedule_(&schedule),
      bindings_(std::move(bindings)),
      pool_(&pool),
      key_(c10::TensorOptions(pool.device()).computeDispatchKey()),
      slots_(program.buffers.size() + schedule.temporaries.size()) {}

const Buffer& Frame::buffer(BufferId id) const { return buffer_of(*program_, *schedule_, id); }

std::int64_t Frame::elements_of(const Buffer& buffer) const {
  std::int64_t elements = 1;
  for (const Size& size : buffer.shape) {
    const std::int64_t value = size.evaluate(bindings_);
    if (value < 0 || __builtin_mul_overflow(elements, value, &elements) ||
        elements > INT64_MAX / element_bytes(buffer.dtype)) {
      fail("'", buffer.name, "' of shape ", buffer.shape, " cannot exist when ", size, " is ",
           value);
    }
  }
  return elements;
}

std::int64_t Frame::bytes(BufferId id) const {
  return elements_of(buffer(id)) * element_bytes(buffer(id).dtype);
}

void Frame::allocate(BufferId id) {
  const Buffer& wanted = buffer(id);
  const std::int64_t elements = elements_of(wanted);
  slot(id) = {c10::Storage(c10::Storage::use_byte_size_t(), elements * element_bytes(wanted.dtype),
                           &pool_->allocator(), true),
              c10::scalarTypeToTypeMeta(scalar_type_of(wanted.dtype)), 0, elements};
}

void Frame::spill(BufferId id, c10::Storage storage) {
  const Buffer& wanted = buffer(id);
  slot(id) = {std::move(storage), c10::scalarTypeToTypeMeta(scalar_type_of(wanted.dtype)), 0,
              elements_of(wanted), true};
}

void Frame::stage(const View& view, const c10::Storage& block, std::int64_t place,
                  c10::IntArrayRef strides) {
  const caffe2::TypeMeta type =
      c10::scalarTypeToTypeMeta(scalar_type_of(buffer(view.buffer).dtype));
  const std::int64_t offset = place / static_cast<std::int64_t>(type.itemsize());
  staged_.emplace_back(
      &view, tensor_in(block, key_, type, offset, values_of(view.shape, bindings_), strides));
}

void Frame::alias(BufferId id, const at::Tensor& tensor, bool spilled) {
  slot(id) = {tensor.storage(), tensor.dtype(), tensor.storage_offset(), tensor.numel(), spilled};
}

void Frame::adopt(const View& view, const at::Tensor& result) {
  const Buffer& wanted = buffer(view.buffer);
  const Sizes sizes = values_of(view.shape, bindings_);
  if (!result.defined() || result.layout() != c10::kStrided) {
    fail("it returned no dense tensor for '", wanted.name, "'");
  }
  if (result.sizes() != c10::IntArrayRef(sizes) ||
      result.scalar_type() != scalar_type_of(wanted.dtype)) {
    fail("it returned ", type_text(result.scalar_type()), " ", result.sizes(),
         " where the plan has ", wanted.dtype, " ", c10::IntArrayRef(sizes));
  }
  if (Slot& target = slot(view.buffer); !target.storage) {
    // A result that shares an argument's memory, or holds more than itself, is copied.
    const std::int64_t elements = elements_of(wanted);
    if (result.use_count() == 1 && result.storage().unique() && result.storage_offset() == 0 &&
        view.offset.evaluate(bindings_) == 0 && result.key_set().has(key_) && !result.is_neg() &&
        has_strides(result, values_of(view.strides, bindings_)) &&
        std::cmp_equal(result.storage().nbytes(), elements * result.element_size())) {
      target = {result.storage(), result.dtype(), 0, elements};
      return;
    }
    allocate(view.buffer);
  }
  tensor(view).copy_(result);
}

at::Tensor Frame::strided(BufferId id, std::int64_t offset, c10::IntArrayRef sizes,
                          c10::IntArrayRef strides) const {
  const Slot& from = slot(id);
  if (!from.storage) {
    fail("the plan reads '", buffer(id).name, "', which holds nothing yet");
  }
  const bool empty = std::ranges::find(sizes, 0) != sizes.end() && std::ranges::min(sizes) == 0;
  if (sizes.size() != strides.size() ||
      (!empty && !is_inside(from.elements, offset, sizes, strides))) {
    fail("the plan has a view of shape ", sizes, ", strides ", strides, " and offset ", offset,
         ", which is outside the ", from.elements, " elements of '", buffer(id).name, "'");
  }
  return tensor_in(from.storage, from.spilled ? c10::DispatchKey::CPU : key_, from.type,
                   from.offset + (empty ? 0 : offset), sizes, strides);
}

at::Tensor Frame::tensor(const View& view) const {
  for (const auto& [staged, tensor] : staged_) {
    if (*staged != view) continue;
    // Each argument is a tensor of its own, as autograd needs for an ATen function's gradient.
    return tensor_in(tensor.storage(), key_, tensor.dtype(), tensor.storage_offset(),
                     tensor.sizes(), tensor.strides());
  }
  return strided(view.buffer, view.offset.evaluate(bindings_), values_of(view.shape, bindings_),
                 values_of(view.strides, bindings_));
}

at::Tensor Frame::tensor(BufferId id) const {
  const Sizes sizes = values_of(buffer(id).shape, bindings_);
  return strided(id, 0, sizes, c10::contiguous_strides(sizes));
}

}  // namespace koila
