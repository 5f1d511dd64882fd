// ATen's operators that have no importer, and the forms of others that their importer lacks.

#include "compiler/import/compose/opaque.h"

#include <algorithm>

#include "compiler/import/torch/aten/call.h"

namespace koila {
namespace {

OpaqueValue opaque_list(AtenCall& c, const AtenValue& list) {
  const std::vector<AtenValue>& items = items_of(list).items;
  if (std::ranges::any_of(items, is_tensor)) return c.tensors(list);
  Shape sizes;
  std::vector<double> numbers;
  const bool real = std::ranges::any_of(items, &AtenValue::as<double>);
  for (const AtenValue& item : items) {
    if (real) numbers.push_back(c.context.number(c.tensor(item)));
    if (!real) sizes.push_back(c.size(item));
  }
  return real ? OpaqueValue(numbers) : OpaqueValue(sizes);
}

OpaqueValue opaque_value(AtenCall& c, const AtenValue& value) {
  if (value.is_none()) return {};
  if (const auto* truth = value.as<bool>()) return *truth;
  if (const auto* size = value.as<Size>()) return *size;
  if (const auto* number = value.as<double>()) return *number;
  if (const auto* text = value.as<std::string>()) return *text;
  return is_tensor(value) ? OpaqueValue(c.tensor(value)) : opaque_list(c, value);
}

}  // namespace

AtenResult import_opaque(AtenCall& c, const std::vector<Ints>& splits) {
  std::vector<OpaqueArgument> arguments;
  arguments.reserve(c.arguments.size());
  for (std::size_t i = 0; i < c.arguments.size(); ++i)
    arguments.push_back({c.arguments[i].name, opaque_value(c, c.at(i))});
  const std::string name = "aten::" + c.op;
  const auto call = can_be_opaque(name) ? resolve_call(name, arguments) : std::nullopt;
  if (!call) fail("it is not supported with these arguments");
  const auto [values, aliased] = opaque(c.context, *call, splits);

  const AtenResult all(values);
  if (!aliased.empty()) {
    if (c.in_place || !is_tensor(c.at(0)) || std::ranges::max(aliased) > 0)
      fail("it gives a view that is not supported");
    for (const AtenValue& each : items_of(all.value).items) {
      (*each.as<std::shared_ptr<AtenTensor>>())
          ->derive_from(c.context, *c.at(0).as<std::shared_ptr<AtenTensor>>(),
                        Aliasing::view_or_copy);
    }
  }
  return call->returns_many ? all.value : items_of(all.value).items[0];
}

}  // namespace koila
