#include "compiler/import/onnx/call.h"

#include <algorithm>

namespace koila {

Expr tensor_in(const OnnxValue& value) {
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

}  // namespace koila
