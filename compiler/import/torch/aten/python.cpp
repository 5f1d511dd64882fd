// What scripts do with Python's own values: numbers, lists, dictionaries, modules and checks.

#include <algorithm>

#include "compiler/import/torch/aten/call.h"

namespace koila {
namespace {

using R = AtenResult;

std::vector<AtenValue> all_arguments(AtenCall& c) {
  std::vector<AtenValue> all;
  all.reserve(c.arguments.size());
  for (std::size_t i = 0; i < c.arguments.size(); ++i) all.push_back(c.at(i));
  return all;
}

std::string key_of(AtenCall& c, const AtenValue& key) {
  return key.as<std::string>() != nullptr ? *key.as<std::string>() : c.size(key).text();
}

R dictionary(AtenCall& c) {
  AtenList list;
  for (std::size_t i = 0; i < c.arguments.size(); i += 2) {
    list.keys.push_back(key_of(c, c.at(i)));
    list.items.push_back(c.at(i + 1));
  }
  return list_of(list.items, list.keys);
}

/// The position of the second argument in the first, which is past the end for a new key.
std::size_t position(AtenCall& c) {
  const AtenList& list = items_of(c.at(0));
  if (!list.keys.empty() || c.at(1).as<std::string>() != nullptr) {
    return std::ranges::find(list.keys, key_of(c, c.at(1))) - list.keys.begin();
  }
  const std::int64_t at = fixed(c.context, c.size(c.at(1)));
  const std::int64_t length = std::ssize(list.items);
  if (at < -length || at >= length) fail("a list of ", length, " has no item ", at);
  return at < 0 ? at + length : at;
}

R get_item(AtenCall& c) {
  const AtenList& list = items_of(c.at(0));
  const std::size_t at = position(c);
  if (at >= list.keys.size() && c.at(1).as<std::string>() != nullptr) {
    fail("there is no '", key_of(c, c.at(1)), "', or it is of a kind that is not supported");
  }
  if (at >= list.items.size()) fail("there is no such item");
  return list.items[at];
}

R set_item(AtenCall& c) {
  AtenList& list = items_of(c.at(0));
  const std::size_t at = position(c);
  if (at == list.keys.size() && at == list.items.size()) {
    list.keys.push_back(key_of(c, c.at(1)));
    list.items.emplace_back();
  }
  if (at >= list.items.size()) fail("there is no such item");
  list.items[at] = c.at(2);
  return c.at(0);
}

R contains(AtenCall& c) {
  const AtenList& list = items_of(c.at(0));
  if (!list.keys.empty()) return AtenValue{position(c) < list.keys.size()};
  const auto matches = [&](const AtenValue& item) {
    if (item.as<std::string>() != nullptr) return key_of(c, item) == key_of(c, c.at(1));
    return c.context.assume_equal(c.size(item), c.size(c.at(1)));
  };
  c.at(1);
  return AtenValue{std::ranges::any_of(list.items, matches)};
}

R identical(AtenCall& c) {
  const AtenValue& a = c.at(0);
  const AtenValue& b = c.at(1);
  bool same = a.held.index() == b.held.index();
  if (same && is_tensor(a))
    same = *a.as<std::shared_ptr<AtenTensor>>() == *b.as<std::shared_ptr<AtenTensor>>();
  if (same && a.as<bool>() != nullptr) same = c.truth(a) == c.truth(b);
  return AtenValue{same == (c.op == "__is__")};
}

R number_of(AtenCall& c) {
  if (c.x().dtype() == DType::boolean) return AtenValue{c.truth(c.at(0))};
  return std::visit([](const auto& number) { return AtenValue{number}; }, c.scalar(c.at(0)));
}

R nothing(AtenCall& c) {
  all_arguments(c);
  return AtenValue();
}

void add_containers(AtenTable& t) {
  t.add("prim::Constant prim::unchecked_cast prim::ListUnpack prim::TupleUnpack _unwrap_optional",
        [](AtenCall& c) -> R { return c.at(0); });
  t.add("prim::ListConstruct prim::TupleConstruct",
        [](AtenCall& c) -> R { return list_of(all_arguments(c)); });
  t.add("prim::DictConstruct dict", dictionary);
  t.add("__getitem__ prim::TupleIndex prim::GetAttr", get_item);
  t.add("_set_item", set_item);
  t.add("__contains__", contains);
  t.add("list values", [](AtenCall& c) -> R { return list_of(items_of(c.at(0)).items); });
  t.add("append", [](AtenCall& c) -> R {
    items_of(c.at(0)).items.push_back(c.at(1));
    return c.at(0);
  });
  t.add("len", [](AtenCall& c) -> R {
    if (const auto* text = c.at(0).as<std::string>()) return AtenValue{Size(std::ssize(*text))};
    return AtenValue{is_tensor(c.at(0)) ? c.x().size(0)
                                        : Size(std::ssize(items_of(c.at(0)).items))};
  });
}

void add_numbers(AtenTable& t) {
  t.add("Int IntImplicit", [](AtenCall& c) -> R { return AtenValue{c.size(c.at(0))}; });
  t.add("Float FloatImplicit", [](AtenCall& c) -> R { return AtenValue{c.context.number(c.x())}; });
  t.add("Bool", [](AtenCall& c) -> R { return AtenValue{c.truth(c.at(0))}; });
  t.add("__not__", [](AtenCall& c) -> R { return AtenValue{!c.truth(c.at(0))}; });
  t.add("ScalarImplicit item _local_scalar_dense", number_of);
  t.add("prim::NumToTensor", [](AtenCall& c) -> R { return c.x(); });
  t.add("__is__ __isnot__", identical);
  t.add("__range_length", [](AtenCall& c) -> R {
    const std::int64_t step = c.integer("step");
    if (step == 0) fail("a range cannot step by 0");
    const Size sign = step > 0 ? 1 : -1;
    return AtenValue{max(0, ceil_div(sign * (c.size(c.at(1)) - c.size(c.at(0))), sign * step))};
  });
  t.add("__derive_index", [](AtenCall& c) -> R {
    return AtenValue{c.size(c.at(1)) + c.size(c.at(0)) * c.size(c.at(2))};
  });
}

void add_questions(AtenTable& t) {
  t.add("size sym_size", [](AtenCall& c) -> R {
    return c.has("dim") ? AtenValue{c.x().size(c.dim())} : list_of(c.x().shape());
  });
  t.add("dim", [](AtenCall& c) -> R { return AtenValue{Size(c.x().rank())}; });
  t.add("numel sym_numel", [](AtenCall& c) -> R { return AtenValue{product(c.x().shape())}; });
  t.add("prim::dtype", [](AtenCall& c) -> R { return AtenValue{Size(aten_code(c.x().dtype()))}; });
  t.add("is_floating_point",
        [](AtenCall& c) -> R { return AtenValue{is_floating(c.x().dtype())}; });
  t.add("prim::is_nested is_autocast_enabled has_torch_function", [](AtenCall& c) -> R {
    all_arguments(c);
    return AtenValue{false};
  });
  // A plan is for any device, so a script takes the branch that needs no special one.
  t.add("prim::type", [](AtenCall& /*c*/) -> R { return AtenValue{std::string("any")}; });
}

}  // namespace

void add_aten_python(AtenTable& t) {
  add_containers(t);
  add_numbers(t);
  add_questions(t);
  t.add("prim::Uninitialized prim::device prim::layout prim::Print warn _assert_tensor_metadata",
        nothing);
  t.add("_assert_async", [](AtenCall& c) {
    c.context.note(
        "the model's assertions about its data are not checked: data that it would reject gives a "
        "result here");
    return nothing(c);
  });
  t.add("format", [](AtenCall& c) -> R {
    all_arguments(c);
    return c.at(0);
  });
  t.add("prim::RaiseException", [](AtenCall& c) -> R {
    fail("with these inputs the model raises an error: ",
         c.at(0).is_none() ? "" : key_of(c, c.at(0)));
  });
}

}  // namespace koila
