#include "compiler/import/context/stored_tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/support/fail.h"

namespace koila {
namespace {

// An expanded tensor has more elements than its file holds, and the file says how many more.
constexpr std::int64_t kMaxExpandedBytes = std::int64_t{1} << 28;

template <class T>
T load(const StoredTensor& tensor, std::int64_t position) {
  T value;
  std::memcpy(&value, tensor.data.bytes.data() + position * sizeof(T), sizeof(T));
  return value;
}

double from_half(std::uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const int fraction = bits & 1023;
  double size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return bits >> 15 != 0 ? -size : size;
}

}  // namespace

Type stored_type(DType dtype, const std::vector<std::int64_t>& shape) {
  Type type{dtype, {shape.begin(), shape.end()}};
  std::int64_t bytes = element_bytes(dtype);
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      fail("no tensor can be ", type);
    }
  }
  return type;
}

std::int64_t count_of(const StoredTensor& tensor) {
  return std::ssize(tensor.data.bytes) / element_bytes(tensor.type.dtype);
}

Scalar element_of(const StoredTensor& tensor, std::int64_t position) {
  switch (tensor.type.dtype) {
    case DType::f32:
      return double{load<float>(tensor, position)};
    case DType::f64:
      return load<double>(tensor, position);
    case DType::f16:
      return from_half(load<std::uint16_t>(tensor, position));
    case DType::bf16:
      return double{
          std::bit_cast<float>(std::uint32_t{load<std::uint16_t>(tensor, position)} << 16)};
    case DType::i64:
      return Size(load<std::int64_t>(tensor, position));
    case DType::i32:
      return Size(load<std::int32_t>(tensor, position));
    case DType::i16:
      return Size(load<std::int16_t>(tensor, position));
    case DType::i8:
      return Size(load<std::int8_t>(tensor, position));
    case DType::u8:
      return Size(load<std::uint8_t>(tensor, position));
    case DType::boolean:
      break;
  }
  return Size(load<std::uint8_t>(tensor, position) != 0 ? 1 : 0);
}

bool is_uniform(const StoredTensor& tensor) {
  const auto bytes = tensor.data.bytes;
  const std::size_t width = element_bytes(tensor.type.dtype);
  return !bytes.empty() &&
         std::memcmp(bytes.data(), bytes.data() + width, bytes.size() - width) == 0;
}

bool is_transpose(const StoredTensor& a, const StoredTensor& b) {
  const Shape& shape = a.type.shape;
  if (shape.size() != 2 || b.type != Type{a.type.dtype, {shape[1], shape[0]}}) return false;
  const std::int64_t rows = *shape[0].constant();
  const std::int64_t columns = *shape[1].constant();
  const std::int64_t width = element_bytes(a.type.dtype);
  constexpr std::int64_t kBand = 64;  // rows at a time, so that both sides stay in the cache
  for (std::int64_t band = 0; band < rows && columns > 0; band += kBand) {
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t row = band; row < std::min(rows, band + kBand); ++row) {
        if (std::memcmp(&a.data.bytes[(row * columns + column) * width],
                        &b.data.bytes[(column * rows + row) * width], width) != 0) {
          return false;
        }
      }
    }
  }
  return true;
}

StoredTensor transposed(const StoredTensor& tensor) {
  const Shape& shape = tensor.type.shape;
  return read_strided({tensor.type.dtype, {shape[1], shape[0]}}, tensor.data, 0,
                      {1, *shape[1].constant()});
}

StoredTensor read_strided(const Type& type, const Blob& storage, std::int64_t offset,
                          const std::vector<std::int64_t>& strides) {
  const std::vector<std::int64_t> shape = evaluate(type.shape, {});
  const std::int64_t width = element_bytes(type.dtype);
  const std::int64_t bytes = *bytes_of(type).constant();
  if (bytes == 0) return {type, make_blob({})};
  if (strides.size() != shape.size() || offset < 0) fail("its strides do not suit ", type);
  Size last = offset;
  std::int64_t dense = 1;
  bool row_major = true;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (strides[dim] < 0) fail("it has a negative stride");
    last = last + Size(shape[dim] - 1) * strides[dim];
    row_major = row_major && (shape[dim] == 1 || strides[dim] == dense);
    dense *= shape[dim];
  }
  const std::int64_t held = std::ssize(storage.bytes);
  if (*last.constant() >= held / width || bytes > std::max(held, kMaxExpandedBytes)) {
    fail(type, " does not fit the ", held, " bytes that the file holds for it");
  }
  if (row_major) return {type, {storage.bytes.subspan(offset * width, bytes), storage.owner}};

  std::vector<std::byte> copy(bytes);
  for (std::int64_t position = 0; position < bytes / width; ++position) {
    std::int64_t from = offset;
    std::int64_t rest = position;
    for (std::size_t dim = shape.size(); dim-- > 0; rest /= shape[dim]) {
      from += rest % shape[dim] * strides[dim];
    }
    std::memcpy(&copy[position * width], &storage.bytes[from * width], width);
  }
  return {type, make_blob(std::move(copy))};
}

}  // namespace koila
