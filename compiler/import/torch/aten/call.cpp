#include "compiler/import/torch/aten/call.h"

#include <algorithm>
#include <array>

namespace koila {
namespace {

int category(DType dtype) { return is_floating(dtype) ? 2 : dtype == DType::boolean ? 0 : 1; }

DType wider(DType a, DType b) {
  if (a == b) return a;
  if (category(a) != category(b)) return category(a) > category(b) ? a : b;
  if (element_bytes(a) != element_bytes(b)) return element_bytes(a) > element_bytes(b) ? a : b;
  return is_floating(a) ? DType::f32 : DType::i16;
}

}  // namespace

AtenResult::AtenResult(const std::vector<Expr>& each) : value(list_of(Shape())) {
  for (const Expr x : each) items_of(value).items.push_back(AtenResult(x).value);
}

AtenList& items_of(const AtenValue& value) {
  const auto* list = value.as<std::shared_ptr<AtenList>>();
  if (list == nullptr) fail("a list is needed");
  return **list;
}

AtenValue list_of(const Shape& sizes) {
  std::vector<AtenValue> items;
  for (const Size& size : sizes) items.push_back({size});
  return list_of(std::move(items));
}

bool is_tensor(const AtenValue& value) {
  return value.as<std::shared_ptr<AtenTensor>>() != nullptr;
}

const AtenValue& AtenCall::get(std::string_view name) {
  return at(std::ranges::find(arguments, name, &AtenArgument::name) - arguments.begin());
}

const AtenValue& AtenCall::at(std::size_t position) {
  static const AtenValue none;
  if (position >= arguments.size()) return none;
  read[position] = true;
  return arguments[position].value;
}

Expr AtenCall::tensor(const AtenValue& value) {
  if (const auto* held = value.as<std::shared_ptr<AtenTensor>>()) return (*held)->read(context);
  const DType dtype = value.as<bool>() != nullptr   ? DType::boolean
                      : value.as<Size>() != nullptr ? DType::i64
                                                    : DType::f64;
  return full(context, {}, dtype, scalar(value));
}

std::optional<Expr> AtenCall::optional(std::string_view name) {
  return has(name) ? std::optional(tensor(name)) : std::nullopt;
}

std::vector<Expr> AtenCall::tensors(const AtenValue& list) {
  std::vector<Expr> all;
  for (const AtenValue& item : items_of(list).items) all.push_back(tensor(item));
  return all;
}

DType AtenCall::result_type(const std::vector<AtenValue>& values, bool real) {
  // Numbers yield to tensors with no dimensions, and those to the rest, unless of a higher
  // category.
  std::array<std::optional<DType>, 3> by_priority;
  for (const AtenValue& value : values) {
    const Expr x = tensor(value);
    std::optional<DType>& slot = by_priority[!is_tensor(value) ? 2 : x.rank() == 0 ? 1 : 0];
    slot = wider(slot.value_or(x.dtype()), x.dtype());
  }
  const DType usual = by_priority[0] || by_priority[1] ? default_dtype : DType::f64;
  if (by_priority[2] == DType::f64) by_priority[2] = usual;
  DType dtype = DType::boolean;
  for (const std::optional<DType>& each : by_priority) {
    if (each && category(*each) > category(dtype)) dtype = *each;
  }
  return real && !is_floating(dtype) ? usual : dtype;
}

std::vector<Expr> AtenCall::promoted(const std::vector<AtenValue>& values, bool real) {
  const DType dtype = result_type(values, real);
  std::vector<Expr> all;
  all.reserve(values.size());
  for (const AtenValue& value : values) all.push_back(cast(tensor(value), dtype));
  return all;
}

Scalar AtenCall::scalar(const AtenValue& value) {
  if (const auto* truth = value.as<bool>()) return Size(*truth ? 1 : 0);
  if (const auto* size = value.as<Size>()) return *size;
  if (const auto* number = value.as<double>()) return *number;
  if (!is_tensor(value)) fail("a number or a tensor is missing");
  return context.scalar(tensor(value));
}

Size AtenCall::size(const AtenValue& value) {
  return value.as<Size>() != nullptr ? *value.as<Size>() : context.size(tensor(value));
}

bool AtenCall::truth(const AtenValue& value) {
  if (const auto* known = value.as<bool>()) return *known;
  return context.number(cast(tensor(value), DType::boolean)) != 0;
}

Shape AtenCall::sizes(std::string_view name) {
  const AtenValue& value = get(name);
  if (value.is_none()) return {};
  if (value.as<std::shared_ptr<AtenList>>() == nullptr) return {size(value)};
  Shape shape;
  for (const AtenValue& item : items_of(value).items) shape.push_back(size(item));
  return shape;
}

Ints AtenCall::integers(std::string_view name) {
  Ints values;
  for (const Size& each : sizes(name)) values.push_back(fixed(context, each));
  return values;
}

std::int64_t AtenCall::integer(std::string_view name, std::optional<std::int64_t> absent) {
  if (!has(name) && !absent) fail("it lacks the argument '", name, "'");
  return has(name) ? fixed(context, size(get(name))) : *absent;
}

double AtenCall::number(std::string_view name, std::optional<double> absent) {
  if (!has(name) && !absent) fail("it lacks the argument '", name, "'");
  return has(name) ? context.number(tensor(name)) : *absent;
}

bool AtenCall::flag(std::string_view name, bool absent) {
  return has(name) ? truth(get(name)) : absent;
}

std::string AtenCall::text(std::string_view name, const std::string& absent) {
  if (has(name) && get(name).as<std::string>() == nullptr) fail("its '", name, "' is not text");
  return has(name) ? *get(name).as<std::string>() : absent;
}

DType AtenCall::dtype(DType absent) { return aten_dtype(integer("dtype", aten_code(absent))); }

int AtenCall::dim(std::string_view name, std::optional<std::int64_t> absent) {
  return wrap_dim(integer(name, absent), x().rank());
}

AtenValue view_of(AtenCall& c, const AtenValue& base, Expr view) {
  const auto tensor = std::make_shared<AtenTensor>(view);
  if (const auto* held = base.as<std::shared_ptr<AtenTensor>>())
    tensor->derive_from(c.context, *held, Aliasing::view);
  return {tensor};
}

void AtenTable::add(std::string_view names, AtenResult (*import)(AtenCall&), Aliasing aliasing) {
  add(names, AtenImporter{import, aliasing});
}

void AtenTable::add_wide(std::string_view names, AtenResult (*import)(AtenCall&)) {
  add(names, AtenImporter{.import = import, .wide = true});
}

void AtenTable::add(std::string_view names, const AtenImporter& importer) {
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    importers[name.find("::") == std::string::npos ? "aten::" + name : name] = importer;
  }
}

}  // namespace koila
