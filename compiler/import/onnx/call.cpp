#include "compiler/import/onnx/call.h"

#include <algorithm>

namespace koila {
namespace {

template <class T, class Numbers>
StoredTensor store_vector(DType dtype, const Numbers& numbers) {
  const auto owner = std::make_shared<const std::vector<T>>(numbers.begin(), numbers.end());
  return {{dtype, {std::ssize(numbers)}}, {std::as_bytes(std::span(*owner)), owner}};
}

}  // namespace

Expr tensor_in(const OnnxValue& value) {
  if (const auto* x = std::get_if<Emulated>(&value))
    fail("the element type ", x->encoding.type->name, " is not supported there");
  if (!std::holds_alternative<Expr>(value)) {
    fail("a tensor is needed, not ", value.index() == 0 ? "an absent value" : "a sequence");
  }
  return std::get<Expr>(value);
}

Expr OnnxCall::input(std::size_t i) const {
  if (!has(i)) fail("it lacks input ", i);
  return tensor_in(values[i]);
}

std::optional<Expr> OnnxCall::optional(std::size_t i) const {
  return has(i) ? std::optional(input(i)) : std::nullopt;
}

std::vector<Expr> OnnxCall::inputs() const {
  std::vector<Expr> all{input(0)};
  for (std::size_t i = 1; i < values.size(); ++i) all.push_back(input(i));
  return all;
}

const EmulatedType* OnnxCall::emulated(std::size_t i) const {
  const Emulated* x = has(i) ? std::get_if<Emulated>(&values[i]) : nullptr;
  return x != nullptr ? x->encoding.type : nullptr;
}

std::int64_t OnnxCall::code(std::size_t i) const {
  return emulated(i) != nullptr ? emulated(i)->code : onnx_code(input(i).dtype());
}

Expr OnnxCall::numbers(std::size_t i, std::optional<DType> dtype) const {
  if (emulated(i) == nullptr) return dtype ? cast(input(i), *dtype) : input(i);
  return numbers_of(std::get<Emulated>(values[i]), dtype.value_or(emulated(i)->carrier));
}

Sequence OnnxCall::sequence(std::size_t i) const {
  if (!has(i) || !std::holds_alternative<Sequence>(values[i])) fail("input ", i, " is no sequence");
  return std::get<Sequence>(values[i]);
}

const OnnxAttribute* OnnxCall::attribute(std::string_view name) {
  read.emplace_back(name);
  const auto found = std::ranges::find(node.attributes, name, &OnnxAttribute::name);
  return found == node.attributes.end() ? nullptr : &*found;
}

std::int64_t OnnxCall::integer(std::string_view name, std::int64_t absent) {
  const auto* found = find<std::int64_t>(name);
  return found != nullptr ? *found : absent;
}

double OnnxCall::number(std::string_view name, double absent) {
  const auto* found = find<double>(name);
  return found != nullptr ? *found : absent;
}

std::string OnnxCall::text(std::string_view name, const std::string& absent) {
  const auto* found = find<std::string>(name);
  return found != nullptr ? *found : absent;
}

Ints OnnxCall::integers(std::string_view name, const Ints& absent) {
  const auto* found = find<Ints>(name);
  return found != nullptr ? *found : absent;
}

std::size_t OnnxCall::choice(std::string_view name, const std::vector<std::string_view>& choices) {
  const std::string given = text(name, std::string(choices[0]));
  const auto found = std::ranges::find(choices, given);
  if (found == choices.end()) fail(name, " = ", given, " is not supported");
  return found - choices.begin();
}

std::optional<Shape> OnnxCall::list(std::string_view name, std::size_t i) {
  if (const auto* found = find<Ints>(name)) return as_sizes(*found);
  return has(i) ? std::optional(context.sizes(input(i))) : std::nullopt;
}

std::optional<Ints> OnnxCall::fixed_list(std::string_view name, std::size_t i) {
  if (const auto* found = find<Ints>(name)) return *found;
  return has(i) ? std::optional(context.integers(input(i))) : std::nullopt;
}

Expr OnnxCall::constant(std::string_view name, const Ints& integers) {
  return context.constant(concat(node.name, "/", name),
                          store_vector<std::int64_t>(DType::i64, integers));
}

Expr OnnxCall::constant(std::string_view name, const std::vector<double>& reals, DType dtype) {
  return context.constant(concat(node.name, "/", name), dtype == DType::f64
                                                            ? store_vector<double>(dtype, reals)
                                                            : store_vector<float>(dtype, reals));
}

Results OnnxCall::apply(Results (*importer)(OnnxCall&), std::vector<OnnxValue> others) {
  OnnxCall inner = *this;
  inner.values = std::move(others);
  Results results = importer(inner);
  read = std::move(inner.read);
  return results;
}

Expr OnnxCall::apply(const std::string& op, std::vector<OnnxValue> others) {
  return tensor_in(apply(onnx_table().at(op), std::move(others)).values.at(0));
}

}  // namespace koila
