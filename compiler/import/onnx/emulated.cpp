#include "compiler/import/onnx/emulated.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

using Kind = EmulatedType::Kind;

constexpr std::array<EmulatedType, 13> kEmulatedTypes{{
    {"UINT16", 4, 16, DType::i32},
    {"UINT32", 12, 32, DType::i64},
    {"UINT64", 13, 64, DType::i64},
    {"FLOAT8E4M3FN", 17, 8, DType::f32, Kind::one_nan, 3, 7, 448},
    {"FLOAT8E4M3FNUZ", 18, 8, DType::f32, Kind::unsigned_zero, 3, 8, 240},
    {"FLOAT8E5M2", 19, 8, DType::f32, Kind::ieee, 2, 15, 57344},
    {"FLOAT8E5M2FNUZ", 20, 8, DType::f32, Kind::unsigned_zero, 2, 16, 57344},
    {"UINT4", 21, 4, DType::u8},
    {"INT4", 22, 4, DType::i8, Kind::signed_integer},
    {"FLOAT4E2M1", 23, 4, DType::f32, Kind::finite, 1, 1, 6},
    {"FLOAT8E8M0", 24, 8, DType::f32, Kind::power_of_two, 0, 127, 0x1p127},
    {"UINT2", 25, 2, DType::u8},
    {"INT2", 26, 2, DType::i8, Kind::signed_integer},
}};

double two_to(int exponent) { return std::ldexp(1.0, exponent); }

Expr at_least(Expr x, double bound) { return le(scalar_like(x, bound), x); }
Expr is_number(Expr x, double number) { return eq(x, scalar_like(x, number)); }
Expr nan_where(Expr condition, Expr x) { return where(condition, scalar_like(x, NAN), x); }
Expr masked(Expr x, std::int64_t mask) {
  return pointwise("bitwise_and", {x, scalar_like(x, Size(mask))});
}

// These two go bit by bit, since no device promises that its pow and log are exact.

/// 2 to a whole power below 2^bits.
Expr exact_power_of_two(Expr exponent, int bits) {
  Expr result = scalar_like(exponent, 1);
  for (int step = 1 << (bits - 1); step > 0; step /= 2) {
    const Expr has_bit = at_least(exponent, step);
    result = where(has_bit, result * two_to(step), result);
    exponent = where(has_bit, exponent - step, exponent);
  }
  return result;
}

/// The greatest power of two up to `size`, of the 2^bits from `least` on.
Expr power_of_two_below(Expr size, double least, int bits) {
  Expr result = scalar_like(size, least);
  for (int step = 1 << (bits - 1); step > 0; step /= 2) {
    const Expr next = result * two_to(step);
    result = where(le(next, size), next, result);
  }
  return result;
}

int exponent_bits(const EmulatedType& type) { return type.bits - 1 - type.fraction_bits; }

Expr decode_float(Expr code, const EmulatedType& type) {
  if (type.kind == Kind::power_of_two) {
    const Expr value = exact_power_of_two(cast(code, DType::f64), 8) * two_to(-type.bias);
    return nan_where(is_number(code, 255), cast(value, DType::f32));
  }
  const double sign = two_to(type.bits - 1);
  const double unit = two_to(type.fraction_bits);
  const Expr negative = at_least(code, sign);
  const Expr rest = where(negative, code - sign, code);
  // Subnormal numbers have the first exponent's spacing.
  const Expr doublings = pointwise("relu", {pointwise("floor", {rest / unit}) - 1.0});
  Expr size = (rest - doublings * unit) * exact_power_of_two(doublings, exponent_bits(type)) *
              two_to(1 - type.bias - type.fraction_bits);
  if (type.kind == Kind::one_nan) size = nan_where(is_number(rest, sign - 1), size);
  if (type.kind == Kind::unsigned_zero) size = nan_where(is_number(code, sign), size);
  if (type.kind == Kind::ieee) {
    size = where(is_number(rest, sign - unit), scalar_like(size, HUGE_VAL),
                 nan_where(at_least(rest, sign - unit), size));
  }
  return where(negative, -size, size);
}

/// In whichever type is quickest to make.
Expr decode(const Emulated& x) {
  const auto& [type, shape] = x.encoding;
  if (!shape || type->bits == 64) return x.held;
  if (type->bits > 8) return masked(cast(x.held, type->carrier), (1LL << type->bits) - 1);
  const Expr fields = unpack_bits(flatten(x.held, 0, x.held.rank()), type->bits);
  const Expr code = reshape(narrow(fields, 0, 0, product(*shape)), *shape);
  if (type->kind == Kind::unsigned_integer) return code;
  if (type->kind != Kind::signed_integer) return decode_float(code, *type);
  return where(at_least(code, two_to(type->bits - 1)), code - two_to(type->bits), code);
}

Expr wrap_integer(Expr x, const EmulatedType& type) {
  if (type.bits == 64) {
    if (!is_floating(x.dtype())) return cast(x, DType::i64);
    x = cast(x, DType::f64);
    return cast(where(at_least(x, 0x1p63), x - 0x1p64, x), DType::i64);
  }
  const double half = type.kind == Kind::signed_integer ? two_to(type.bits - 1) : 0;
  return masked(cast(x, DType::i64) + half, (1LL << type.bits) - 1) - half;
}

Expr round_to_power_of_two(Expr x, const EmulatedType& type, Narrowing how) {
  const double least = two_to(-type.bias);
  const Expr size = abs(cast(x, DType::f64));
  Expr y = power_of_two_below(size, least, 8);
  if (how.rounding == Narrowing::Rounding::up) y = where(lt(y, size), y * 2.0, y);
  if (how.rounding == Narrowing::Rounding::nearest) y = where(le(y * 1.5, size), y * 2.0, y);
  const Expr top = scalar_like(y, type.largest);
  y = how.saturate ? pointwise("minimum", {y, top})
                   : nan_where(lt(size, scalar_like(y, least)), nan_where(lt(top, y), y));
  return nan_where(pointwise("isnan", {size}), y);
}

Expr round_float(Expr x, const EmulatedType& type, Narrowing how) {
  if (type.kind == Kind::power_of_two) return round_to_power_of_two(x, type, how);
  if (x.dtype() != DType::f64) x = cast(x, DType::f32);
  const Expr spacing = power_of_two_below(abs(x), two_to(1 - type.bias), exponent_bits(type)) *
                       two_to(-type.fraction_bits);
  Expr y = pointwise("round", {x / spacing}) * spacing;
  if (how.saturate || type.kind == Kind::finite) {
    y = clamp(y, -type.largest, type.largest);
  } else {
    const Expr beyond = type.kind == Kind::ieee ? y * HUGE_VAL : scalar_like(y, NAN);
    y = where(lt(scalar_like(y, type.largest), abs(y)), beyond, y);
  }
  if (type.kind == Kind::finite) return where(pointwise("isnan", {y}), scalar_like(y, -0.0), y);
  return type.kind == Kind::unsigned_zero ? where(is_number(y, 0), scalar_like(y, 0), y) : y;
}

/// Turns the order of unsigned numbers into that of signed ones, and back.
Expr flip_top_bit(Expr x) { return x + scalar_like(x, Size(INT64_MAX)) + 1.0; }

/// What an operator does with the elements of its data.
enum class Use : std::uint8_t { measures, compares, moves, picks, wraps, divides };

std::optional<Use> use_of(const OnnxNode& node) {
  static const std::map<Use, std::vector<std::string_view>> operators{
      {Use::measures, {"Equal", "NonZero", "Shape", "Size"}},
      {Use::compares, {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}},
      {Use::moves,
       {"BitwiseAnd", "BitwiseOr",    "BitwiseXor", "Compress",       "Concat",   "DepthToSpace",
        "Expand",     "Flatten",      "Gather",     "GatherElements", "GatherND", "Reshape",
        "Slice",      "SpaceToDepth", "Split",      "Squeeze",        "Tile",     "Transpose",
        "Trilu",      "Unsqueeze",    "Where"}},
      {Use::picks, {"Clip", "Max", "Min", "ReduceMax", "ReduceMin", "TopK"}},
      {Use::wraps, {"Add", "BitwiseNot", "CumSum", "MatMul", "Mul", "ReduceSum", "Sub"}},
      {Use::divides, {"Div", "Mod"}}};
  for (const auto& [use, names] : operators) {
    if (node.domain.empty() && std::ranges::count(names, node.op) > 0) return use;
  }
  return {};
}

}  // namespace

const EmulatedType* emulated_type(std::int64_t code) {
  const auto* found = std::ranges::find(kEmulatedTypes, code, &EmulatedType::code);
  return found == kEmulatedTypes.end() ? nullptr : found;
}

Expr numbers_of(const Emulated& x, DType dtype) {
  const Expr numbers = decode(x);
  if (x.encoding.type->bits < 64 || !is_floating(dtype)) return cast(numbers, dtype);
  const Expr real = cast(numbers, DType::f64);
  return cast(where(at_least(real, 0), real, real + 0x1p64), dtype);
}

Emulated narrow_to(Expr x, const EmulatedType& type, Narrowing how) {
  const Expr y = is_floating(type.carrier) ? round_float(x, type, how) : wrap_integer(x, type);
  return {cast(y, type.carrier), {&type}};
}

Emulated emulate(Expr held, const Encoding& encoding) {
  if (encoding.packed) return {held, encoding};
  return narrow_to(held, *encoding.type, {false, Narrowing::Rounding::nearest});
}

Expr unpack_bits(Expr bytes, int bits) {
  if (bytes.dtype() != DType::u8 || (bits != 2 && bits != 4 && bits != 8))
    fail(bytes.type(), " cannot hold fields of ", bits, " bits");
  const Expr whole = cast(bytes, DType::f32);
  if (bits == 8) return whole;
  std::vector<Expr> fields;
  Expr rest = whole;
  for (int shift = bits; shift < 8; shift += bits) {
    const Expr above = pointwise("floor", {whole * two_to(-shift)});
    fields.push_back(rest - above * two_to(bits));
    rest = above;
  }
  fields.push_back(rest);
  return flatten(stack(fields, -1), bytes.rank() - 1, bytes.rank() + 1);
}

Expr divide_unsigned(Expr a, Expr b) {
  // Half of `a` is a signed number too, and twice its quotient is short by 1 at most.
  const Expr half = masked(masked(a, -2) / 2.0, INT64_MAX);
  const Expr guess = where(at_least(b, 0), half / b * 2.0, scalar_like(a, 0));
  return guess + cast(le(flip_top_bit(b), flip_top_bit(a - guess * b)), DType::i64);
}

Results import_emulated(OnnxCall& call, Results (*importer)(OnnxCall&)) {
  const std::size_t data = call.node.op == "Where" ? 1 : 0;
  const EmulatedType* type = call.emulated(data);
  const std::optional<Use> use = type != nullptr ? use_of(call.node) : std::nullopt;
  if (!use) return importer(call);

  const bool flips = type->bits == 64 && (use == Use::compares || use == Use::picks);
  std::vector<OnnxValue> carriers = call.values;
  for (std::size_t i = 0; i < carriers.size(); ++i) {
    if (call.emulated(i) != type) continue;
    carriers[i] = flips ? flip_top_bit(call.numbers(i)) : call.numbers(i);
  }
  if (type->bits == 64 && use == Use::divides) {
    call.ignore("fmod");
    const Expr quotient = divide_unsigned(call.numbers(0), call.numbers(1));
    return Emulated{call.node.op == "Div" ? quotient : call.numbers(0) - quotient * call.numbers(1),
                    {type}};
  }
  Results results = call.apply(importer, std::move(carriers));
  if (use == Use::measures || use == Use::compares) return results;
  for (std::size_t i = 0; i < (use == Use::moves ? results.values.size() : 1); ++i) {
    const Expr y = tensor_in(results.values[i]);
    results.values[i] =
        use == Use::wraps ? narrow_to(y, *type) : Emulated{flips ? flip_top_bit(y) : y, {type}};
  }
  return results;
}

}  // namespace koila
