// onnxruntime's operators on weights of a few bits, with a scale for each block.

#include <array>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/onnx/quantization.h"

namespace koila {
namespace {

int field_bits(OnnxCall& c) {
  const std::int64_t bits = c.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) fail("bits = ", bits, " is not supported");
  return static_cast<int>(bits);
}

std::int64_t block_size(OnnxCall& c) {
  const std::int64_t block = c.integer("block_size", 128);
  if (block < 1) fail("a block cannot have ", block, " elements");
  return block;
}

Expr as_rows(OnnxCall& c, Expr x, const Size& rows) {
  return reshape(x, infer_shape(c.context, {rows, -1}, product(x.shape())));
}

Results matmul_n_bits(OnnxCall& c) {
  if (c.has(4)) fail("g_idx is not supported: quantise the model without reordering");
  c.ignore("accuracy_level");  // it is the least that will do
  const int bits = field_bits(c);
  const std::int64_t block = block_size(c);
  const Size rows = c.get<std::int64_t>("N");
  const Size columns = c.get<std::int64_t>("K");
  const Expr codes = narrow(unpack_bits(as_rows(c, c.input(1), rows), bits), 1, 0, columns);
  const Expr scale = as_rows(c, quantization_parameter(c, 2), rows);
  c.context.require_equal(scale.size(1), ceil_div(columns, block));
  Expr zero = scalar_like(scale, 1 << (bits - 1));
  if (c.has(3)) {
    const bool is_packed = c.input(3).dtype() == DType::u8;
    zero = is_packed ? narrow(unpack_bits(as_rows(c, c.input(3), rows), bits), 1, 0, scale.size(1))
                     : reshape(quantization_parameter(c, 3), scale.shape());
  }
  const Expr weight = dequantize(codes, scale, zero, {1, block});
  const Expr y = matmul(c.input(), transpose(cast(weight, c.input().dtype()), 0, 1));
  return c.has(5) ? y + c.input(5) : y;
}

/// What bitsandbytes' sixteen codes stand for: in FP4, and in NF4.
constexpr std::array<std::array<double, 16>, 2> kFourBitLevels{
    {{0, 1.0 / 192, 2.0 / 3, 1, 1.0 / 3, 0.5, 1.0 / 6, 0.25, -0.0, -1.0 / 192, -2.0 / 3, -1,
      -1.0 / 3, -0.5, -1.0 / 6, -0.25},
     {-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
      -0.18477343022823334, -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725,
      0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
      0.7229568362236023, 1}}};

Results matmul_bnb4(OnnxCall& c) {
  c.ignore("training_mode");
  const auto& levels = kFourBitLevels.at(wrap_dim(c.get<std::int64_t>("quant_type"), 2));
  std::vector<double> pairs;  // for each byte, whose high half comes first
  for (std::size_t byte = 0; byte < 256; ++byte)
    pairs.insert(pairs.end(), {levels.at(byte / 16), levels.at(byte % 16)});
  const Expr table = reshape(c.constant("levels", pairs, DType::f32), {256, 2});
  const Expr values = take(table, 0, cast(c.input(1), DType::i64));
  const Shape shape{c.get<std::int64_t>("N"), c.get<std::int64_t>("K")};
  const Expr line = narrow(flatten(values, 0, values.rank()), 0, 0, product(shape));
  const Expr real = dequantize(line, quantization_parameter(c, 2), {}, {0, block_size(c)});
  const Expr weight = reshape(cast(real, c.input().dtype()), shape);
  return matmul(c.input(), c.flag("transB", true) ? transpose(weight, 0, 1) : weight);
}

Results gather_blocks(OnnxCall& c) {
  const int bits = field_bits(c);
  const Expr all_scales = quantization_parameter(c, 2);
  const int rank = all_scales.rank();
  const int dim = wrap_dim(c.integer("gather_axis", 0), rank);
  const int blocked = wrap_dim(c.integer("quantize_axis", 1), rank);
  if (dim == blocked) fail("it cannot gather along the axis of its blocks");
  const Expr index = wrap_index(c.input(1), all_scales.size(dim));
  const auto picked = [&](Expr x) { return take(x, dim, index); };
  // Where the rows are whole bytes, only those that are picked are unpacked.
  const auto numbers = [&](std::size_t i) {
    if (c.emulated(i) == nullptr) {
      if (dim == rank - 1) fail("it cannot gather along the axis that is packed");
      return unpack_bits(picked(c.input(i)), bits);
    }
    const auto& [held, encoding] = std::get<Emulated>(c.values[i]);
    Shape shape = encoding.packed.value_or(Shape());
    const auto bytes = std::ssize(shape) == rank && dim < rank - 1 && encoding.type->bits == 4
                           ? divide_exactly(shape.back(), 2)
                           : std::nullopt;
    if (!bytes) return picked(c.numbers(i, DType::f32));
    shape.back() = *bytes;
    const Expr rows = picked(reshape(held, shape));
    shape = rows.shape();
    shape.back() = *bytes * 2;
    return numbers_of({rows, {encoding.type, shape}}, DType::f32);
  };
  const Expr scale = picked(all_scales);
  const Expr zero = c.has(3) ? narrow(numbers(3), -1, 0, scale.size(-1))
                             : scalar_like(scale, c.emulated(0) != nullptr ? 0 : 1 << (bits - 1));
  const Granularity how{blocked < dim ? blocked : blocked - rank, block_size(c)};
  return cast(dequantize(numbers(0), scale, zero, how), c.input(2).dtype());
}

}  // namespace

void add_onnx_packed_weights(OnnxTable& t) {
  t.insert({{"com.microsoft::MatMulNBits", matmul_n_bits},
            {"com.microsoft::MatMulBnb4", matmul_bnb4},
            {"com.microsoft::GatherBlockQuantized", gather_blocks}});
}

}  // namespace koila
