#include "compiler/ir/signature.h"

#include <algorithm>

namespace koila {
namespace {

std::int64_t fixed(const Size& size, std::string_view name) {
  const auto constant = size.constant();
  if (!constant) fail("the attribute '", name, "' is ", size, ", and must be a number");
  return *constant;
}

}  // namespace

const Type& Signature::in(std::size_t i) const {
  if (i >= arity()) fail("operand ", i + 1, " is missing");
  return graph_->type(node_->operands[i]);
}

std::int64_t Signature::integer(std::string_view name) const {
  return fixed(get<Size>(name), name);
}

std::vector<std::int64_t> Signature::integers(std::string_view name) const {
  std::vector<std::int64_t> numbers;
  for (const Size& size : get<Shape>(name)) numbers.push_back(fixed(size, name));
  return numbers;
}

std::vector<int> Signature::dims() const {
  std::vector<int> all;
  for (const std::int64_t given : integers("dims")) {
    const int dim = wrap_dim(given, rank());
    if (std::ranges::count(all, dim) > 0) fail("dimension ", dim, " is named twice");
    all.push_back(dim);
  }
  return all;
}

Factors Signature::no_factors() const {
  Factors factors;
  for (const ValueId id : node_->operands)
    factors.operands.emplace_back(graph_->type(id).shape.size());
  for (const ValueId id : node_->results)
    factors.results.emplace_back(graph_->type(id).shape.size());
  return factors;
}

Factors Signature::parallel(const Shape& shape, const std::vector<int>& except) const {
  Factors factors = no_factors();
  for (int d = 0; d < std::ssize(shape); ++d) {
    // Factor d stands for dimension d in every case, so that a rule can change its kind.
    const bool skipped = std::ranges::count(except, d) > 0;
    factors.add(shape[d], skipped ? Factor::Kind::whole : Factor::Kind::parallel);
    const auto attach = [&](DimFactors& tensor, const Type& type) {
      const std::ptrdiff_t own = d + std::ssize(tensor) - std::ssize(shape);
      if (own >= 0 && !skipped && (type.shape[own] != 1 || shape[d] == 1)) tensor[own] = {d};
    };
    for (std::size_t i = 0; i < arity(); ++i) attach(factors.operands[i], in(i));
    for (std::size_t i = 0; i < factors.results.size(); ++i) attach(factors.results[i], out(i));
  }
  return factors;
}

void Typing::operands(std::size_t least, std::size_t most) const {
  if (arity() < least || arity() > most) fail("it cannot take ", arity(), " operands");
}

void Typing::same(const Shape& a, const Shape& b, int except) const {
  if (a.size() != b.size()) fail("the shapes ", a, " and ", b, " differ in rank");
  for (int d = 0; d < std::ssize(a); ++d) {
    if (d != except) same(a[d], b[d]);
  }
}

DType Typing::same_dtype(std::initializer_list<std::size_t> operands) const {
  const DType dtype = in(*operands.begin()).dtype;
  for (const std::size_t i : operands) {
    if (i < arity() && in(i).dtype != dtype) fail("the element types differ");
  }
  return dtype;
}

DType Typing::floating(std::initializer_list<std::size_t> operands) const {
  const DType dtype = same_dtype(operands);
  if (!is_floating(dtype)) fail("it needs floating-point operands");
  return dtype;
}

Shape Typing::broadcast(const Shape& a, const Shape& b) const {
  const bool a_longer = a.size() >= b.size();
  Shape shape = a_longer ? a : b;
  const Shape& other = a_longer ? b : a;
  for (std::size_t i = 0; i < other.size(); ++i) {
    Size& size = shape[i + shape.size() - other.size()];
    if (size == other[i] || other[i] == 1) continue;
    if (size == 1) {
      size = other[i];
      continue;
    }
    // A symbol whose example is 1, beside a size whose example is not, is there to be broadcast.
    const bool size_is_one = builder_->hint(size) == 1;
    if (size_is_one != (builder_->hint(other[i]) == 1)) {
      if (const auto symbol = (size_is_one ? size : other[i]).symbol())
        throw SymbolIsFixed(*symbol, 1);
    }
    same(size, other[i]);
  }
  return shape;
}

}  // namespace koila
