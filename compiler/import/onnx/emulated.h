#pragma once

// The element types that ONNX has and the kernels lack. A weight of one keeps the file's bits, and
// each reader decodes it. Any other value is held as numbers of a type that has room for them all.

#include <cstdint>
#include <optional>
#include <string_view>

#include "compiler/import/compose/shapes.h"

namespace koila {

struct EmulatedType {
  enum class Kind : std::uint8_t {
    unsigned_integer,
    signed_integer,
    finite,         // a float with no NaN
    one_nan,        // all ones but the sign is NaN
    unsigned_zero,  // minus zero is NaN
    ieee,           // a float with infinities
    power_of_two,
  };

  std::string_view name;
  int code;  // ONNX's
  int bits;
  DType carrier;  // uint64's has its bits, so from 2^63 on it shows negative numbers
  Kind kind = Kind::unsigned_integer;
  int fraction_bits = 0;
  int bias = 0;
  double largest = 0;  // of a float
};

/// Null for any other type.
const EmulatedType* emulated_type(std::int64_t code);

struct Encoding {
  const EmulatedType* type = nullptr;
  std::optional<Shape> packed;  // where the file's bits are held: the shape of their elements
};

struct Emulated {
  Expr held;
  Encoding encoding;
};

/// Its numbers, converted as ONNX's Cast does.
Expr numbers_of(const Emulated& x, DType dtype);
inline Expr numbers_of(const Emulated& x) { return numbers_of(x, x.encoding.type->carrier); }

struct Narrowing {
  enum class Rounding : std::uint8_t { up, down, nearest };

  bool saturate = true;              // of an 8-bit float. Integers wrap around.
  Rounding rounding = Rounding::up;  // of a power of two
};

/// ONNX's Cast.
Emulated narrow_to(Expr x, const EmulatedType& type, Narrowing how = {});
/// An input or a weight, from the tensor that stands for it.
Emulated emulate(Expr held, const Encoding& encoding);

/// The fields of each byte, lowest first, as f32. The last dimension grows by 8 / bits.
Expr unpack_bits(Expr bytes, int bits);
/// The quotient of two i64 that are read as unsigned.
Expr divide_unsigned(Expr a, Expr b);

class OnnxCall;
struct Results;

/// Calls an importer that knows no emulated type on the carriers, where that is right for it.
Results import_emulated(OnnxCall& call, Results (*importer)(OnnxCall&));

}  // namespace koila
