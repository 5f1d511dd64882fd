#include "compiler/ops/opaque.h"

#include <algorithm>

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"
#include "runtime/plan/purity.h"

namespace koila {
namespace {

// A koila::opaque_grad has the attributes and the operands of its koila::opaque, and then the
// gradients of the results numbered in `given`. It makes those of the operands in `wanted`.

using Types = std::vector<Type>;
using Numbers = std::vector<std::int64_t>;

std::size_t input_count(const Signature& s) { return s.integer("inputs"); }

bool lists(const Signature& s, std::string_view name, std::int64_t operand) {
  return std::ranges::count(s.get<Shape>(name), Size(operand)) > 0;
}

std::vector<Numbers> splits_of(const Signature& s) {
  std::vector<Numbers> splits;
  for (const Shape& split : s.list<Shape>("splits")) splits.push_back(evaluate(split, {}));
  return splits;
}

/// The size of a split's index, as the first operand that has it shows.
Size extent_of(const Signature& s, const Numbers& split) {
  for (std::size_t i = 0; i < input_count(s); ++i) {
    if (split[i] >= 0) return s.in(i).shape[wrap_dim(split[i], s.rank(i))];
  }
  fail("a split is in no operand");
}

/// The function's operands and then its results, which are chunks where the operands are.
Types tensors_of(const Signature& s) {
  Types types;
  for (std::size_t i = 0; i < input_count(s); ++i) types.push_back(s.in(i));
  for (Type& result : s.list<Type>("results")) types.push_back(std::move(result));
  for (const Numbers& split : splits_of(s)) {
    if (split.size() != types.size()) fail("a split does not name every tensor");
    for (std::size_t i = input_count(s); i < types.size(); ++i) {
      Shape& shape = types[i].shape;
      if (split[i] < 0) fail("a split is not in every result");
      shape[wrap_dim(split[i], static_cast<int>(shape.size()))] = extent_of(s, split);
    }
  }
  return types;
}

Types opaque_types(const Typing& s) {
  s.operands(input_count(s), input_count(s));
  const Types all = tensors_of(s);
  for (const Numbers& split : splits_of(s)) {
    for (std::size_t i = 0; i < s.arity(); ++i) {
      if (split[i] >= 0) s.same(s.in(i).shape[wrap_dim(split[i], s.rank(i))], extent_of(s, split));
    }
  }
  return {all.begin() + static_cast<std::ptrdiff_t>(s.arity()), all.end()};
}

Types gradient_types(const Typing& s) {
  const Types all = tensors_of(s);
  Types types;
  Size elements;
  for (const std::int64_t i : s.integers("wanted")) {
    types.push_back(all[wrap_dim(i, static_cast<int>(input_count(s)))]);
    elements = elements + product(types.back().shape);
  }
  if (types.empty()) fail("it wants no gradient");
  return s.get<bool>("joined") ? Types{{types[0].dtype, {elements}}} : types;
}

/// `tensors` says which of the function's tensors each of the node's operands and results is like.
Factors factors_like(const Signature& s, const Numbers& tensors) {
  Factors factors = s.no_factors();
  for (const Numbers& split : splits_of(s)) {
    const bool summed = split.at(tensors.at(s.arity())) < 0;
    const int factor =
        factors.add(extent_of(s, split), summed ? Factor::Kind::reduce : Factor::Kind::parallel);
    for (std::size_t i = 0; i < s.arity() + factors.results.size(); ++i) {
      DimFactors& tensor = i < s.arity() ? factors.operands[i] : factors.results[i - s.arity()];
      if (const std::int64_t dim = split.at(tensors.at(i)); dim >= 0) tensor.at(dim) = {factor};
    }
  }
  return factors;
}

Numbers first_numbers(std::size_t count) {
  const Order order = row_major(count);
  return {order.begin(), order.end()};
}

Factors gradient_factors(const Signature& s) {
  Numbers tensors = first_numbers(input_count(s));
  for (const std::int64_t i : s.integers("given")) tensors.push_back(input_count(s) + i);
  for (const std::int64_t i : s.integers("wanted")) tensors.push_back(i);
  return factors_like(s, tensors);
}

/// Operands whose gradients one call makes. The planner merges one partial result for each node,
/// so gradients that are summed over all splits are joined into one.
struct GradientGroup {
  Numbers wanted;
  bool joined = false;
};

std::vector<GradientGroup> groups_of(const Signature& s) {
  const std::vector<Numbers> splits = splits_of(s);
  std::vector<GradientGroup> groups{{}, {.joined = true}};
  for (std::int64_t i = 0; i < static_cast<std::int64_t>(s.arity()); ++i) {
    if (!is_floating(s.in(i).dtype) || lists(s, "ignores", i)) continue;
    const auto sliced =
        std::ranges::count_if(splits, [&](const Numbers& in) { return in[i] >= 0; });
    const bool trains = lists(s, "trains", i);
    const Numbers& joined = groups[1].wanted;
    if (trains && sliced == std::ssize(splits)) {
      groups[0].wanted.push_back(i);
    } else if (trains && sliced == 0 &&
               (joined.empty() || s.in(joined[0]).dtype == s.in(i).dtype)) {
      groups[1].wanted.push_back(i);
    } else {
      groups.push_back({{i}});
    }
  }
  std::erase_if(groups, [](const GradientGroup& group) { return group.wanted.empty(); });
  return groups;
}

Gradients opaque_gradient(const Backward& b) {
  std::vector<Expr> operands;
  operands.reserve(b.arity());
  for (std::size_t i = 0; i < b.arity(); ++i) operands.push_back(b.x(i));
  Numbers given;
  for (std::int64_t i = 0; i < std::ssize(b.node().results); ++i) {
    if (!b.has_grad(i)) continue;
    given.push_back(i);
    operands.push_back(b.grad(i));
  }
  Gradients gradients(b.arity());
  for (const auto& [wanted, joined] : groups_of(b)) {
    Attributes attributes = b.node().attributes;
    attributes.insert(
        {{"given", shape_of(given)}, {"wanted", shape_of(wanted)}, {"joined", joined}});
    const auto made = b.x().builder->nodes("koila::opaque_grad", operands, attributes);
    Size start;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const Shape shape = b.x(wanted[i]).shape();
      gradients[wanted[i]] =
          joined ? reshape(narrow(made[0], 0, start, product(shape)), shape) : made[i];
      start = start + product(shape);
    }
  }
  return gradients;
}

std::vector<View> next_operands(Lowering& l, std::size_t& next, std::int64_t count) {
  std::vector<View> views;
  for (; std::ssize(views) < count; ++next)
    views.push_back(l.operand(next, row_major(l.rank(next))));
  return views;
}

struct ArgumentOf {
  Lowering& l;
  std::size_t& next;

  Argument operator()(const auto& value) const { return value; }
  Argument operator()(const Type& type) const { fail(type, " cannot be an argument"); }
  Argument operator()(const NextOperand& /*place*/) const { return next_operands(l, next, 1)[0]; }
  Argument operator()(const AttributeList& list) const {
    std::vector<Scalar> numbers;
    for (const Attribute& item : list.items) {
      if (const auto* number = std::get_if<double>(&item)) numbers.emplace_back(*number);
    }
    return numbers.empty() ? Argument(next_operands(l, next, std::ssize(list.items))) : numbers;
  }
};

std::vector<Argument> arguments_of(Lowering& l, std::size_t& next) {
  std::vector<Argument> arguments;
  for (const Attribute& argument : l.get<AttributeList>("arguments").items)
    arguments.push_back(std::visit(ArgumentOf{l, next}, argument));
  return arguments;
}

Size scratch_of(const Signature& s, std::string_view direction) {
  const Numbers line = s.integers(direction);
  return growing_bytes(s) * line.at(0) + line.at(1);
}

void lower_opaque(Lowering& l) {
  std::size_t next = 0;
  l.call_returning(l.get<std::string>("call"), arguments_of(l, next), scratch_of(l, "forward"));
}

/// Only here is it known that the gradient is needed.
void lower_gradient(Lowering& l) {
  const auto& call = l.get<std::string>("call");
  if (const std::int64_t i = l.integers("wanted")[0]; !lists(l, "trains", i)) {
    fail(label(l.node()), ": LibTorch cannot differentiate ", call, " by its tensor number ", i + 1,
         ". Detach that tensor, or --freeze what it depends on");
  }
  std::size_t next = 0;
  std::vector<Argument> arguments = arguments_of(l, next);
  const auto& given = l.get<Shape>("given");
  arguments.insert(arguments.end(), {next_operands(l, next, std::ssize(given)), given,
                                     l.get<Shape>("wanted"), l.get<bool>("joined")});
  l.call_returning(concat(kGradientOf, call), std::move(arguments), scratch_of(l, "backward"));
}

Sample opaque_sample() {
  const Shape scratch{4, 1 << 16};
  return {{f32({3, 4}), f32({4})},
          {{"call", std::string("aten::atan2")},
           {"inputs", Size(2)},
           {"arguments", AttributeList{{NextOperand(), NextOperand()}}},
           {"results", AttributeList{{f32({3, 4})}}},
           {"splits", AttributeList{{Shape{0, -1, 0}, Shape{1, 0, 1}}}},
           {"trains", Shape{0, 1}},
           {"ignores", Shape{}},
           {"forward", scratch},
           {"backward", scratch}}};
}

}  // namespace

Size growing_bytes(const Signature& opaque) {
  const Types types = tensors_of(opaque);
  const std::vector<Numbers> splits = splits_of(opaque);
  Size total;
  for (std::size_t i = 0; i < types.size(); ++i) {
    const Size bytes = bytes_of(types[i]);
    if (!bytes.constant() || std::ranges::any_of(splits, [&](auto& in) { return in[i] >= 0; }))
      total = total + bytes;
  }
  return total;
}

void define_opaque(OperatorTable& table) {
  constexpr const char* kWhole = "is an operator that Koila has no definition for";
  define(table, {.name = "koila::opaque",
                 .types = opaque_types,
                 .factors =
                     [](const Signature& s) {
                       return factors_like(s, first_numbers(s.arity() + s.node().results.size()));
                     },
                 .whole = kWhole,
                 .gradient = opaque_gradient,
                 .flops = [](const Signature& s) { return growing_bytes(s) * 25; },
                 .lower = lower_opaque,
                 .builtin = Builtin::opaque,
                 .samples = {opaque_sample()}});
  define(table, {.name = "koila::opaque_grad",
                 .types = gradient_types,
                 .factors = gradient_factors,
                 .whole = kWhole,
                 .flops = [](const Signature& s) { return growing_bytes(s) * 75; },
                 .combiner = Sink::sum,
                 .lower = lower_gradient,
                 .builtin = Builtin::opaque});
}

}  // namespace koila
