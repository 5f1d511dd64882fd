// ATen's operators that make, fill, copy and convert tensors.

#include <algorithm>
#include <cmath>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/torch/aten/call.h"
#include "compiler/ops/custom_gradient.h"

namespace koila {
namespace {

using R = AtenResult;

/// The type that PyTorch gives a tensor of these numbers.
DType natural_type(AtenCall& c, const std::vector<AtenValue>& numbers) {
  const DType dtype = c.result_type(numbers);
  return numbers.empty() || is_floating(dtype) ? c.default_dtype : dtype;
}

/// A number as a tensor of this type holds it.
Scalar held_as(AtenCall& c, const AtenValue& number, DType dtype) {
  Scalar value = c.scalar(number);
  const Size* size = std::get_if<Size>(&value);
  if (size != nullptr && !size->constant()) return value;
  return c.context.scalar(cast(c.tensor(number), dtype));
}

/// Of zeros, new_zeros, zeros_like and their kin.
Type wanted_type(AtenCall& c, DType usual) {
  const bool like = c.op.ends_with("_like");
  if (like || c.op.starts_with("new_")) usual = c.x().dtype();
  return {c.dtype(usual), like ? c.x().shape() : c.sizes("size")};
}

R filled(AtenCall& c) {
  const bool given = c.has("fill_value");
  const Type type =
      wanted_type(c, given ? natural_type(c, {c.get("fill_value")}) : c.default_dtype);
  const Scalar value = given ? held_as(c, c.get("fill_value"), type.dtype)
                             : Size(c.op.find("ones") != std::string::npos ? 1 : 0);
  return full(c.context, type.shape, type.dtype, value);
}

R random(AtenCall& c) {
  const Type type = wanted_type(c, c.default_dtype);
  return c.op.starts_with("randn") ? cast(gaussian(c.context, type.shape), type.dtype)
                                   : uniform(c.context, type.shape, type.dtype);
}

R counting(AtenCall& c) {
  const AtenValue start = c.has("start") ? c.get("start") : AtenValue{Size(0)};
  const AtenValue step = c.has("step") ? c.get("step") : AtenValue{Size(1)};
  const DType natural = natural_type(c, {start, c.get("end"), step});
  // Integers between fractional bounds are counted by rules of LibTorch's own.
  const auto is_fraction = [](const AtenValue& x) {
    return x.as<double>() != nullptr && *x.as<double>() != std::floor(*x.as<double>());
  };
  if (!is_floating(c.dtype(natural)) &&
      std::ranges::any_of(c.arguments, is_fraction, &AtenArgument::value)) {
    return import_opaque(c);
  }
  return range(c.context, c.scalar(start), c.scalar(c.get("end")), c.scalar(step),
               c.dtype(natural));
}

R evenly_spaced(AtenCall& c) {
  // For integers and 16 bits, PyTorch rounds the ends and the step first.
  const DType dtype = c.dtype(c.default_dtype);
  if (c.has("dtype") && dtype != DType::f32 && dtype != DType::f64) return import_opaque(c);
  const Size steps = c.size(c.get("steps"));
  const Expr share = cast(arange(c.context, steps), DType::f64) /
                     value_of(c.context, max(steps - 1, 1), DType::f64);
  return cast(share * (c.number("end") - c.number("start")) + c.number("start"), dtype);
}

R from_data(AtenCall& c) {
  if (is_tensor(c.at(0))) {
    const DType dtype = c.dtype(c.x().dtype());
    return c.op == "as_tensor" && dtype == c.x().dtype() ? R(c.at(0)) : R(cast(c.x(), dtype));
  }
  if (c.flag("requires_grad")) fail("a tensor that a script makes cannot require a gradient");
  const bool is_list = c.at(0).as<std::shared_ptr<AtenList>>() != nullptr;
  const std::vector<AtenValue> numbers = is_list ? items_of(c.at(0)).items : std::vector{c.at(0)};
  const DType dtype = c.dtype(c.op == "scalar_tensor" ? c.default_dtype : natural_type(c, numbers));
  std::vector<Expr> elements;
  elements.reserve(numbers.size());
  for (const AtenValue& number : numbers)
    elements.push_back(full(c.context, {}, dtype, held_as(c, number, dtype)));
  return is_list ? stack(elements, 0) : elements[0];
}

R convert(AtenCall& c) {
  const DType dtype = c.has("other") ? c.tensor("other").dtype() : c.dtype(c.x().dtype());
  if (dtype == c.x().dtype() && !c.flag("copy") && c.op != "_to_copy") return c.at(0);
  return cast(c.x(), dtype);
}

}  // namespace

void add_aten_sources(AtenTable& t) {
  t.add(
      "zeros ones empty full new_zeros new_ones new_empty new_full zeros_like ones_like empty_like "
      "full_like",
      filled);
  t.add("rand randn rand_like randn_like", random);
  t.add("bernoulli", [](AtenCall& c) -> R {
    const Expr usual = c.in_place ? full(c.context, {}, DType::f32, 0.5) : c.x();
    const Expr chance = cast(c.has("p") ? c.tensor("p") : usual, DType::f32);
    return with_zero_gradients(cast(lt(uniform(c.context, c.x().shape()), chance), c.x().dtype()),
                               {c.x()});
  });
  t.add("uniform", [](AtenCall& c) -> R {
    const Expr share = uniform(c.context, c.x().shape(), c.x().dtype());
    return share * (c.number("to", 1) - c.number("from", 0)) + c.number("from", 0);
  });
  t.add("arange", counting);
  t.add("linspace", evenly_spaced);
  t.add("eye", [](AtenCall& c) -> R {
    const Expr rows = unsqueeze(arange(c.context, c.size(c.get("n"))), 1);
    return cast(eq(rows, arange(c.context, c.size(c.get(c.has("m") ? "m" : "n")))),
                c.dtype(c.default_dtype));
  });
  t.add("tensor as_tensor scalar_tensor", from_data);
  t.add("to type_as _to_copy cpu cuda", convert);
  t.add("clone lift_fresh_copy lift_fresh", [](AtenCall& c) -> R { return c.x(); });
  t.add("copy fill", [](AtenCall& c) -> R {
    if (!is_tensor(c.at(0))) return list_of(items_of(c.at(0)).items, items_of(c.at(0)).keys);
    const Expr source = cast(c.tensor(c.at(1)), c.x().dtype());
    if (source.id == c.x().id) return source;  // as when BatchNorm hands its statistics back
    return with_zero_gradients(broadcast_to(source, c.x().shape()), {c.x()});
  });
  t.add("zero", [](AtenCall& c) -> R { return with_zero_gradients(zeros_like(c.x()), {c.x()}); });
}

}  // namespace koila
