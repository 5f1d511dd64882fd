#pragma once

// The arithmetic that quantised operators share. Products of integers are exact.

#include "compiler/import/onnx/call.h"

namespace koila {

/// Which elements share a scale and a zero point, unless all do: those at one position along
/// `axis`, or with a `block`, those in each run of that many along it.
struct Granularity {
  std::int64_t axis = 1;
  std::int64_t block = 0;
};

/// Input `i`, a scale or a zero point, which never trains.
Expr quantization_parameter(OnnxCall& c, std::size_t i, DType dtype = DType::f32);
/// (x - zero) * scale, for three of one floating type.
Expr dequantize(Expr x, Expr scale, std::optional<Expr> zero, Granularity granularity = {});

/// Whole numbers as f32, less their zero point.
struct Centred {
  Expr numbers;
  double bound = 255;  // none is further from 0
};

/// 8-bit integers. A vector of zero points lies along `dim`, and any other tensor broadcasts.
Centred centre(ImportContext& context, Expr x, std::optional<Expr> zero, int dim);
/// As i32.
Expr integer_product(const Centred& a, const Centred& b);
/// The product with a quantised weight, for which x is quantised over its own range.
Expr dynamic_product(Expr x, const Centred& weight, Expr weight_scale);

}  // namespace koila
