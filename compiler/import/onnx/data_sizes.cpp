#include "compiler/import/onnx/data_sizes.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"
#include "compiler/ir/operator.h"
#include "runtime/plan/parts.h"

namespace koila {
namespace {

constexpr std::int64_t kLeastUsualLength = 128;

/// A guess at a length that the model predicts: that of its longest input.
std::int64_t usual_length(ImportContext& context) {
  std::int64_t longest = kLeastUsualLength;
  for (const Leaf& leaf : context.graph().leaves) {
    const Shape& shape = context.graph().type(leaf.value).shape;
    for (int dim = 0; leaf.role == Role::input && dim < std::ssize(shape); ++dim) {
      if (dim != leaf.batch_axis && !shape[dim].constant())
        longest = std::max(longest, context.hint(shape[dim]));
    }
  }
  return longest;
}

/// The elements as i64 scalars. Exporters join known sizes with others, so this looks through that.
std::vector<Expr> scalars_of(ImportContext& context, Expr list) {
  std::vector<Expr> scalars;
  for (std::vector<Expr> pending{list}; !pending.empty();) {
    const Expr x = pending.back();
    pending.pop_back();
    const Node* node = context.producer_of(x);
    const bool keeps_elements =
        node != nullptr &&
        (node->op->is(Builtin::reshape) || (node->op->is(Builtin::cat) && x.rank() == 1) ||
         (node->op->is(Builtin::cast) && x.dtype() == DType::i64));
    if (keeps_elements) {
      for (const ValueId id : std::views::reverse(node->operands)) pending.push_back(context[id]);
    } else if (product(x.shape()) == 1) {
      scalars.push_back(reshape(cast(x, DType::i64), {}));
    } else {
      for (const Expr each : unstack(flatten(cast(x, DType::i64), 0, x.rank()), 0))
        scalars.push_back(each);
    }
    step_count(context, std::ssize(scalars));
  }
  return scalars;
}

/// The side of a cube of this volume, for as many dimensions as depend on the data.
std::int64_t side_for(ImportContext& context, const std::vector<Expr>& sizes, std::int64_t volume) {
  const auto unknown = std::ranges::count_if(sizes, [&](Expr x) { return context.needs_data(x); });
  return std::lround(
      std::pow(volume, 1.0 / static_cast<double>(std::max<std::int64_t>(unknown, 1))));
}

/// Replaces input `i` by its elements as sizes, which cannot be negative.
void read_input(OnnxCall& c, std::size_t i, std::int64_t volume) {
  const std::vector<Expr> scalars = scalars_of(c.context, c.input(i));
  const std::int64_t hint = side_for(c.context, scalars, volume);
  Shape sizes;
  sizes.reserve(scalars.size());
  for (const Expr scalar : scalars) sizes.push_back(c.context.read_size(scalar, hint));
  c.values[i] = reshape(c.context.vector_of(sizes), c.input(i).shape());
}

Expr not_below(Expr x, const Size& least) {
  return pointwise("maximum", {x, scalar_like(x, least)});
}

/// Of the steps from 0 towards `span`. Both are i64, and the step is not 0.
Expr steps_across(Expr span, Expr step) {
  const Expr ahead = where(lt(step, scalar_like(step, 0)), -span, span);
  return (not_below(ahead, 0) + abs(step) - 1.0) / abs(step);
}

Results range_from_data(OnnxCall& c) {
  c.ignore("stash_type");
  const DType dtype = c.input().dtype();
  const auto wide = [&](std::size_t i) {
    return cast(reshape(c.input(i), {}), is_floating(dtype) ? DType::f64 : DType::i64);
  };
  const Expr start = wide(0);
  const Expr step = wide(2);
  Expr span = wide(1) - start;
  if (dtype == DType::f32)
    span = cast(reshape(c.input(1), {}) - reshape(c.input(0), {}), DType::f64);
  const Expr count = is_floating(dtype)
                         ? cast(not_below(pointwise("ceil", {span / step}), 0), DType::i64)
                         : steps_across(span, step);
  const Size length = c.context.read_size(count, usual_length(c.context));
  return cast(start + cast(arange(c.context, length), step.dtype()) * step, dtype);
}

/// True if `end` is spelt as `start + 1`.
bool is_successor(ImportContext& context, Expr end, Expr start) {
  const auto bare = [&](ValueId id) {
    for (const Node* made = context.producer(id); made != nullptr && made->op->is(Builtin::reshape);
         made = context.producer(id)) {
      id = made->operands[0];
    }
    return id;
  };
  const Node* node = context.producer(bare(end.id));
  if (node == nullptr || node->op->opcode != Opcode::add) return false;
  const std::vector<ValueId> terms = node->operands;
  const Elements* added = context.known(context[terms[1]]);
  return bare(terms[0]) == bare(start.id) && added != nullptr && *added == Elements{Size(1)};
}

Results slice_from_data(OnnxCall& c) {
  ImportContext& context = c.context;
  Expr x = c.input();
  const std::vector<Expr> starts = scalars_of(context, c.input(1));
  const std::vector<Expr> ends = scalars_of(context, c.input(2));
  const Dims first = dims_between(0, static_cast<int>(starts.size()));
  const Ints axes = c.fixed_list("axes", 3).value_or(Ints(first.begin(), first.end()));
  const Ints steps = c.fixed_list("steps", 4).value_or(Ints(starts.size(), 1));
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size())
    fail("its starts, ends, axes and steps differ in number");
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const int dim = wrap_dim(axes[i], x.rank());
    if (steps[i] == 0 || steps[i] <= -kEndless || steps[i] >= kEndless)
      fail("a slice cannot step by ", steps[i]);
    if (steps[i] > 0 && !context.needs_data(starts[i]) && !context.needs_data(ends[i])) {
      x = context.range_of(x, dim, context.size(starts[i]), context.size(ends[i]), steps[i]);
      continue;
    }
    const Size size = x.size(dim);
    // This is how a loop picks one element. Like Gather's, its position must be inside the tensor.
    if (steps[i] == 1 && is_successor(context, ends[i], starts[i])) {
      const Expr at = reshape(starts[i], {1});
      x = take(x, dim, where(eq(at, value_of(context, -1)), at, wrap_index(at, size)));
      continue;
    }
    const Size back = steps[i] < 0 ? -1 : 0;
    const auto bound = [&](Expr at, const Size& least) {
      return clamp(wrap_index(at, size), value_of(context, least), value_of(context, size + back));
    };
    const Expr from = bound(starts[i], 0);
    const Expr step = value_of(context, steps[i]);
    const Size length = context.read_size(steps_across(bound(ends[i], back) - from, step),
                                          context.hint(ceil_div(size, std::abs(steps[i]))));
    x = take(x, dim, from + arange(context, length) * step);
  }
  return x;
}

/// Sizes cannot say that their product is another, so the tensor takes its new shape on its way
/// from one part of the plan to the next.
Results reshape_from_data(OnnxCall& c) {
  ImportContext& context = c.context;
  const Expr x = c.input();
  std::vector<Expr> sizes = scalars_of(context, c.input(1));
  const std::int64_t hint = side_for(context, sizes, context.hint(product(x.shape())));
  const bool zero_is_size = c.flag("allowzero");
  Expr rest = value_of(context, 1);
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    Expr& size = sizes[dim];
    if (!zero_is_size && dim < x.rank())
      size = where(eq(size, value_of(context, 0)), value_of(context, x.size(dim)), size);
    rest = rest * abs(size);
  }
  const Expr inferred = value_of(context, product(x.shape())) / not_below(rest, 1);
  Shape shape;
  for (const Expr size : sizes) {
    const bool is_plain = !context.needs_data(size) && context.size(size) != -1;
    shape.push_back(context.read_size(
        is_plain ? size : where(eq(size, value_of(context, -1)), inferred, size), hint));
  }
  ControlBuilder& control = context.control();
  const std::size_t before = context.end_block();
  const Expr y = control.variable({x.dtype(), shape});
  control.assign(before, y, x);
  return y;
}

/// Where the tensor has more than one element, a 1 in the shape stands for that size.
void read_expansion(OnnxCall& c) {
  ImportContext& context = c.context;
  std::vector<Expr> sizes = scalars_of(context, c.input(1));
  const Shape own = c.input().shape();
  for (std::size_t i = 1; i <= std::min(own.size(), sizes.size()); ++i) {
    Expr& size = sizes[sizes.size() - i];
    const Size& has = own[own.size() - i];
    if (has == 1 || !context.needs_data(size)) continue;
    const Expr wanted = where(eq(size, value_of(context, 1)), value_of(context, has), size);
    context.control().check_equal(context.read_size(wanted, context.hint(has)), has);
    size = value_of(context, has);
  }
  c.values[1] = stack(sizes, 0);
  read_input(c, 1, usual_length(context));
}

Results unique(OnnxCall& c) {
  ImportContext& context = c.context;
  const bool has_axis = c.attribute("axis") != nullptr;
  const Expr x = has_axis ? c.input() : flatten(c.input(), 0, c.input().rank());
  const int dim = c.axis(0, x.rank());
  const Size count = x.size(dim);
  const Expr rows = flatten(
      move_dim(is_floating(x.dtype()) ? detach(x) : cast(x, DType::i64), dim, 0), 1, x.rank());
  // The sorts are stable, so equal rows stay in their order.
  const Expr place = arange(context, count);
  Expr order = place;
  for (const Expr column : unstack(rows, 1) | std::views::reverse)
    order = take(order, 0, topk(take(column, 0, order), 0, count, false).second);
  const Expr previous = take(order, 0, not_below(place - 1.0, 0));
  const Expr differs = pointwise("ne", {take(rows, 0, order), take(rows, 0, previous)});
  const Expr changes = reshape(sum(cast(differs, DType::i64), {1}), {count});
  const Expr starts =
      pointwise("logical_or", {cast(changes, DType::boolean), eq(place, value_of(context, 0))});
  Expr firsts = take(order, 0, context.positions_of_true(starts));
  Expr group = cumsum(cast(starts, DType::i64), 0) - 1.0;
  if (!c.flag("sorted", true)) {
    const auto [earliest, by_first] = topk(firsts, 0, firsts.size(0), false);
    const Expr ranks = scatter_add(zeros_like(firsts), 0, by_first, positions(firsts, 0));
    firsts = earliest;
    group = take(ranks, 0, group);
  }
  return std::vector{
      take(x, dim, firsts), firsts, scatter_add(zeros_like(order), 0, order, group),
      scatter_add(zeros_like(firsts), 0, group, full(context, {count}, DType::i64, 1))};
}

}  // namespace

std::optional<Results> import_data_sizes(OnnxCall& call) {
  ImportContext& context = call.context;
  const std::string op = full_name(call.node);
  const auto varies = [&](std::size_t i) {
    return call.has(i) && context.needs_data(call.input(i));
  };
  const auto length_at = [&](std::int64_t axis) {
    return context.hint(call.input().size(call.axis(axis, call.input().rank())));
  };
  if (op == "Range" && (varies(0) || varies(1) || varies(2))) return range_from_data(call);
  if (op == "Slice" && (varies(1) || varies(2))) return slice_from_data(call);
  if (op == "Reshape" && varies(1) && context.options().inference) return reshape_from_data(call);
  if (op == "Expand" && varies(1)) read_expansion(call);
  if (op == "ConstantOfShape" && varies(0)) read_input(call, 0, usual_length(context));
  if (op == "OneHot" && varies(1)) read_input(call, 1, usual_length(context));
  if (op == "TopK" && varies(1)) read_input(call, 1, length_at(-1));
  if ((op == "Tile" || op == "Pad") && varies(1)) read_input(call, 1, 2);
  if (op == "Resize" && varies(3)) read_input(call, 3, context.hint(product(call.input().shape())));
  return std::nullopt;
}

void add_onnx_data_sizes(OnnxTable& table) { table["Unique"] = unique; }

}  // namespace koila
