#include "compiler/ir/graph.h"

#include <algorithm>

namespace koila {

Size bytes_of(const Type& type) { return product(type.shape) * element_bytes(type.dtype); }

std::ostream& operator<<(std::ostream& out, const Type& type) {
  return out << type.dtype << type.shape;
}

bool AttributeList::operator==(const AttributeList& other) const = default;

void for_each_size(Attributes& attributes, const std::function<void(Size&)>& visit) {
  const std::function<void(Attribute&)> open = [&](Attribute& attribute) {
    if (auto* size = std::get_if<Size>(&attribute)) visit(*size);
    if (auto* shape = std::get_if<Shape>(&attribute)) std::ranges::for_each(*shape, visit);
    if (auto* type = std::get_if<Type>(&attribute)) std::ranges::for_each(type->shape, visit);
    if (auto* list = std::get_if<AttributeList>(&attribute))
      std::ranges::for_each(list->items, open);
  };
  for (auto& [name, attribute] : attributes) open(attribute);
}

std::string label(const std::string& source, Phase phase) {
  return phase == Phase::backward ? source + " (gradient)" : source;
}

Blob make_blob(std::vector<std::byte> bytes) {
  auto owner = std::make_shared<const std::vector<std::byte>>(std::move(bytes));
  return {*owner, owner};
}

ValueId Graph::add_value(Type type) {
  types.push_back(std::move(type));
  return static_cast<ValueId>(types.size() - 1);
}

Bindings hints_of(const Graph& graph) {
  Bindings hints;
  for (const auto& [name, value] : graph.hints) hints.set(Symbol(name), value);
  return hints;
}

std::vector<std::optional<std::size_t>> producers_of(const Graph& graph) {
  std::vector<std::optional<std::size_t>> producers(graph.types.size());
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const ValueId result : graph.nodes[i].results) producers[index(result)] = i;
  }
  return producers;
}

std::vector<std::vector<std::size_t>> readers_of(const Graph& graph) {
  std::vector<std::vector<std::size_t>> readers(graph.types.size());
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    for (const ValueId operand : graph.nodes[i].operands) readers[index(operand)].push_back(i);
  }
  return readers;
}

}  // namespace koila
