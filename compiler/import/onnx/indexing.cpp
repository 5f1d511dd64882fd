// ONNX's operators that pick and place elements.

#include "compiler/import/compose/indexing.h"

#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

Ints first_axes(std::size_t count) {
  const Dims dims = dims_between(0, static_cast<int>(count));
  return {dims.begin(), dims.end()};
}

/// Going backwards from before the first element, ONNX starts at that element. Python takes none.
Size backward_start(ImportContext& context, const Size& start, const Size& size) {
  const bool is_before =
      start.constant().value_or(0) <= -kEndless ||
      (start.constant().value_or(0) < kEndless && !context.assume_at_most(0, start + size));
  return is_before ? 0 : start;
}

Results slice_of(OnnxCall& c) {
  Expr x = c.input();
  const Shape starts = c.list("starts", 1).value_or(Shape());
  const Shape ends = c.list("ends", 2).value_or(Shape());
  const Ints axes = c.fixed_list("axes", 3).value_or(first_axes(starts.size()));
  const Ints steps = c.fixed_list("steps", 4).value_or(Ints(starts.size(), 1));
  if (ends.size() != starts.size() || axes.size() != starts.size() ||
      steps.size() != starts.size()) {
    fail("its starts, ends, axes and steps differ in number");
  }
  for (std::size_t i = 0; i < starts.size(); ++i) {
    const int dim = wrap_dim(axes[i], x.rank());
    const Size start = steps[i] < 0 ? backward_start(c.context, starts[i], x.size(dim)) : starts[i];
    x = c.context.range_of(x, dim, start, ends[i], steps[i]);
  }
  return x;
}

Results gather_of(OnnxCall& c) {
  const Expr x = c.input(0);
  const Expr index = c.input(1);
  const int dim = c.axis(0, x.rank());
  if (const Elements* known = c.context.known(index); known != nullptr && known->size() == 1) {
    return regroup(select(x, dim, c.context.size(index)), dim, dim, index.shape());
  }
  return take(x, dim, wrap_index(index, x.size(dim)));
}

Results gather_nd(OnnxCall& c) {
  const Expr x = c.input(0);
  const Expr index = c.input(1);
  const int batch_dims = wrap_dim(c.integer("batch_dims", 0), index.rank());
  std::vector<Expr> indices = unstack(index, -1);
  for (int dim = batch_dims; dim-- > 0;) {
    c.context.require_equal(x.size(dim), index.size(dim));
    indices.insert(indices.begin(), positions(indices.at(indices.size() - 1), dim));
  }
  return take_many(x, 0, indices);
}

Scattering scattering(OnnxCall& c) {
  return static_cast<Scattering>(c.choice("reduction", {"none", "add", "mul", "max", "min"}));
}

Results scatter(OnnxCall& c) {
  return scatter_elements(c.input(0), c.axis(0, c.input().rank()), c.input(1), c.input(2),
                          scattering(c));
}

Results pad_of(OnnxCall& c) {
  Expr x = c.input();
  const auto border =
      static_cast<Border>(c.choice("mode", {"constant", "reflect", "edge", "wrap"}));
  const Shape pads = c.list("pads", 1).value_or(Shape());
  const double value = c.has(2) ? c.context.number(c.input(2)) : c.number("value", 0);
  const Ints axes = c.fixed_list("axes", 3).value_or(first_axes(x.rank()));
  if (pads.size() != 2 * axes.size()) fail("the pads ", pads, " do not suit ", x.type());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    x = pad_border(x, wrap_dim(axes[i], x.rank()), pads[i], pads[i + axes.size()], border, value);
  }
  return x;
}

Results one_hot(OnnxCall& c) {
  const Size depth = c.context.size(c.input(1));
  const int rank = c.input().rank() + 1;
  const int dim = c.axis(-1, rank);
  const Expr index = unsqueeze(wrap_index(cast(c.input(), DType::i64), depth), dim);
  c.context.freeze(c.input(2));
  return where(eq(index, along(arange(c.context, depth), dim, rank)), select(c.input(2), 0, 1),
               select(c.input(2), 0, 0));
}

Results reverse_sequence(OnnxCall& c) {
  const Expr x = c.input();
  const int time = wrap_dim(c.integer("time_axis", 0), x.rank());
  const Expr length = along(c.input(1), wrap_dim(c.integer("batch_axis", 1), x.rank()), x.rank());
  const Expr step = positions(x, time);
  return gather(x, time,
                broadcast_to(where(lt(step, length), length - step - 1.0, step), x.shape()));
}

Results tensor_scatter(OnnxCall& c) {
  const Expr cache = c.input(0);
  const int dim = c.axis(-2, cache.rank());
  Expr index = positions(c.input(1), dim);
  if (c.has(2)) index = index + along(c.input(2), 0, cache.rank());
  if (c.choice("mode", {"linear", "circular"}) == 1) {
    index = pointwise("remainder", {index, value_of(c.context, cache.size(dim))});
  }
  return scatter_elements(cache, dim, broadcast_to(index, c.input(1).shape()), c.input(1));
}

}  // namespace

void add_onnx_indexing(OnnxTable& t) {
  t.insert({{"Slice", slice_of},
            {"Gather", gather_of},
            {"GatherND", gather_nd},
            {"Scatter", scatter},
            {"ScatterElements", scatter},
            {"Pad", pad_of},
            {"OneHot", one_hot},
            {"ReverseSequence", reverse_sequence},
            {"TensorScatter", tensor_scatter}});
  t["GatherElements"] = [](OnnxCall& c) -> Results {
    return gather_elements(c.input(0), c.axis(0, c.input().rank()), c.input(1));
  };
  t["ScatterND"] = [](OnnxCall& c) -> Results {
    return put_many(c.input(0), 0, unstack(c.input(1), -1), c.input(2), scattering(c));
  };
  t["NonZero"] = [](OnnxCall& c) -> Results { return stack(c.context.nonzero(c.input()), 0); };
  t["Compress"] = [](OnnxCall& c) -> Results {
    const Expr x =
        c.attribute("axis") != nullptr ? c.input() : flatten(c.input(), 0, c.input().rank());
    return take(x, c.axis(0, x.rank()), c.context.nonzero(c.input(1))[0]);
  };
  t["Trilu"] = [](OnnxCall& c) -> Results {
    return triangle(c.input(), c.has(1) ? c.context.size(c.input(1)) : 0, c.flag("upper", true));
  };
}

}  // namespace koila
