#include "compiler/import/context/fold.h"

#include <cmath>

#include "compiler/import/compose/shapes.h"
#include "compiler/ir/operator.h"
#include "runtime/kernels/arithmetic.h"

namespace koila {
namespace {

/// Abandons a node.
struct Undecided {};

double round_bits(double x, int digits, int least_exponent, double largest) {
  if (!std::isfinite(x) || x == 0) return x;
  const int unit = std::max(std::ilogb(x), least_exponent) - digits + 1;
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(x, -unit)), unit);
  return std::abs(rounded) > largest ? std::copysign(INFINITY, x) : rounded;
}

Scalar store_real(double x, DType dtype) {
  if (dtype == DType::f32) return round_bits(x, 24, -126, 0x1.fffffep127);
  if (dtype == DType::bf16) return round_bits(x, 8, -126, 0x1.fep127);
  return dtype == DType::f16 ? round_bits(x, 11, -14, 65504) : x;
}

/// A value as a tensor of this type would hold it.
Scalar store(const Scalar& value, DType dtype) {
  const Size* size = std::get_if<Size>(&value);
  if (size != nullptr && !size->constant()) {
    if (element_bytes(dtype) < 4) throw Undecided();
    return value;
  }
  if (is_floating(dtype)) {
    return store_real(
        size != nullptr ? static_cast<double>(*size->constant()) : std::get<double>(value), dtype);
  }
  const std::int64_t whole =
      size != nullptr ? *size->constant() : to_integer(std::get<double>(value));
  if (dtype == DType::i32) return Size(static_cast<std::int32_t>(whole));
  if (dtype == DType::i16) return Size(static_cast<std::int16_t>(whole));
  if (dtype == DType::i8) return Size(static_cast<std::int8_t>(whole));
  return Size(dtype == DType::u8 ? static_cast<std::uint8_t>(whole) : whole);
}

std::optional<Size> as_size(const Scalar& value) {
  if (const Size* size = std::get_if<Size>(&value)) return *size;
  const double number = std::get<double>(value);
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return {};
  return static_cast<std::int64_t>(number);
}

class Arithmetic {
 public:
  Arithmetic(Builder& builder, bool assume) : builder_(&builder), assume_(assume) {}

  [[nodiscard]] std::int64_t integer(const Size& size) const {
    if (!size.constant() && !assume_) throw Undecided();
    return size.constant() ? *size.constant() : fixed(*builder_, size);
  }

  [[nodiscard]] Scalar apply(Opcode opcode, const Elements& x, bool real) const {
    if (opcode == Opcode::where) return integer(std::get<Size>(x[0])) != 0 ? x[1] : x[2];
    const std::optional<Size> a = as_size(x[0]);
    const std::optional<Size> b = as_size(x.back());
    if (a && b && !(a->constant() && b->constant())) {
      if (const auto result = symbolic(opcode, *a, *b, real)) return *result;
    }
    if (real) return compute<double>(opcode, number(x[0]), number(x.back()));
    if (divides(opcode) && integer(*b) == 0) throw Undecided();
    return Size(compute<std::int64_t>(opcode, integer(*a), integer(*b)));
  }

 private:
  [[nodiscard]] double number(const Scalar& value) const {
    const Size* size = std::get_if<Size>(&value);
    return size != nullptr ? static_cast<double>(integer(*size)) : std::get<double>(value);
  }

  [[nodiscard]] bool at_most(const Size& a, const Size& b) const {
    if (!assume_ && !provably_at_most(a, b) && !provably_at_most(b + 1, a)) throw Undecided();
    return builder_->assume_at_most(a, b);
  }

  [[nodiscard]] bool equal(const Size& a, const Size& b) const {
    if (assume_) return builder_->assume_equal(a, b);
    if (a != b && !provably_at_most(a + 1, b) && !provably_at_most(b + 1, a)) throw Undecided();
    return a == b;
  }

  [[nodiscard]] std::optional<Size> symbolic(Opcode opcode, const Size& a, const Size& b,
                                             bool real) const {
    switch (opcode) {
      case Opcode::floor:
      case Opcode::ceil:
      case Opcode::trunc:
        return a;
      case Opcode::neg:
        return -a;
      case Opcode::abs:
        return at_most(0, a) ? a : -a;
      case Opcode::add:
        return a + b;
      case Opcode::sub:
        return a - b;
      case Opcode::mul:
        return a * b;
      case Opcode::maximum:
        return at_most(a, b) ? b : a;
      case Opcode::minimum:
        return at_most(a, b) ? a : b;
      case Opcode::eq:
      case Opcode::ne:
        return equal(a, b) == (opcode == Opcode::eq) ? 1 : 0;
      case Opcode::lt:
        return at_most(a + 1, b) ? 1 : 0;
      case Opcode::le:
        return at_most(a, b) ? 1 : 0;
      default:
        break;
    }
    if (!divides(opcode) || !at_most(1, b)) return {};
    if (const auto exact = divide_exactly(a, b)) return opcode == Opcode::div ? *exact : 0;
    if (real || !at_most(0, a)) return {};
    return opcode == Opcode::div ? floor_div(a, b) : a - floor_div(a, b) * b;
  }

  Builder* builder_;
  bool assume_;
};

/// An operand, read by coordinates that broadcast.
struct ConstantArray {
  Ints shape;
  const Elements* elements;

  [[nodiscard]] const Scalar& at(const Ints& place) const {
    std::int64_t position = 0;
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      const std::int64_t i = place[place.size() - shape.size() + dim];
      position = position * shape[dim] + (shape[dim] == 1 ? 0 : i);
    }
    return (*elements)[position];
  }
};

std::vector<Ints> places_in(const Ints& shape) {
  std::vector<Ints> places(*product(as_sizes(shape)).constant(), Ints(shape.size()));
  for (std::int64_t position = 0; position < std::ssize(places); ++position) {
    std::int64_t rest = position;
    for (std::size_t dim = shape.size(); dim-- > 0; rest /= shape[dim]) {
      places[position][dim] = rest % shape[dim];
    }
  }
  return places;
}

struct Folder {
  Signature s;
  Arithmetic arithmetic;
  std::vector<ConstantArray> x;

  [[nodiscard]] Scalar combine(Opcode opcode, const Elements& operands) const {
    return arithmetic.apply(opcode, operands, is_floating(s.in(0).dtype));
  }

  [[nodiscard]] Scalar reduce(Ints place) const {
    const Sink sink = *s.node().op->combiner;
    const Opcode opcode = sink == Sink::sum   ? Opcode::add
                          : sink == Sink::max ? Opcode::maximum
                                              : Opcode::minimum;
    Ints block(place.size(), 1);
    for (const int dim : s.dims()) block[dim] = x[0].shape[dim];
    std::optional<Scalar> total;
    for (const Ints& step : places_in(block)) {
      for (const int dim : s.dims()) place[dim] = step[dim];
      total = total ? combine(opcode, {*total, x[0].at(place)}) : x[0].at(place);
    }
    if (!total) throw Undecided();
    return *total;
  }

  [[nodiscard]] Scalar viewed(const Ints& place, std::size_t result) const {
    const Shape& shape = s.in(0).shape;
    const View operand{{}, 0, shape, dense_strides(shape, row_major(shape.size()))};
    const View view = s.node().op->view(s, operand, result).value();
    std::int64_t position = arithmetic.integer(view.offset);
    for (std::size_t dim = 0; dim < place.size(); ++dim)
      position += place[dim] * arithmetic.integer(view.strides[dim]);
    if (position < 0 || position >= std::ssize(*x[0].elements)) throw Undecided();
    return (*x[0].elements)[position];
  }

  /// Of the operators that move elements along one dimension.
  [[nodiscard]] Scalar moved(Ints place) const {
    const Operator& op = *s.node().op;
    const ConstantArray* from = x.data();
    const int dim = s.dim();
    if (op.is(Builtin::cat)) {
      for (; place[dim] >= from->shape[dim]; ++from) place[dim] -= from->shape[dim];
    } else {
      const Ints at = op.is(Builtin::take) ? Ints{place[dim], 0} : place;
      place[dim] = arithmetic.integer(std::get<Size>(x[1].at(at)));
    }
    if (place[dim] < 0 || place[dim] >= from->shape[dim]) throw Undecided();
    return from->at(place);
  }

  [[nodiscard]] Scalar element(const Ints& place, std::size_t result) const {
    const Operator& op = *s.node().op;
    if (op.opcode) {
      Elements operands;
      for (const ConstantArray& operand : x) operands.push_back(operand.at(place));
      return combine(*op.opcode, operands);
    }
    if (op.is(Builtin::full)) return literal_of(s.node());
    if (op.is(Builtin::reduce)) return reduce(place);
    if (op.is(Builtin::arange)) return Size(place[0]);
    if (op.view) return viewed(place, result);
    if (op.is(Builtin::cast) || op.is(Builtin::custom_gradient)) return x[0].at(place);
    if (op.is(Builtin::cat) || op.is(Builtin::gather) || (op.is(Builtin::take) && x.size() == 2))
      return moved(place);
    throw Undecided();
  }
};

}  // namespace

std::optional<std::vector<Elements>> fold(Builder& builder, const Node& node,
                                          const std::vector<const Elements*>& operands,
                                          bool assume) {
  Folder folder{{builder.graph(), node}, {builder, assume}, {}};
  for (std::size_t i = 0; i < operands.size(); ++i) {
    folder.x.push_back({evaluate(folder.s.in(i).shape, {}), operands[i]});
  }
  std::vector<Elements> results(node.results.size());
  try {
    for (std::size_t i = 0; i < results.size(); ++i) {
      for (const Ints& place : places_in(evaluate(folder.s.out(i).shape, {}))) {
        results[i].push_back(store(folder.element(place, i), folder.s.out(i).dtype));
      }
    }
  } catch (const Undecided&) {
    return {};
  }
  return results;
}

}  // namespace koila
