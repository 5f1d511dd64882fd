// ONNX's operators that make tensors, and those that give elements another shape.

#include <algorithm>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/onnx/call.h"
#include "runtime/plan/parts.h"

namespace koila {
namespace {

const EncodedTensor* encoded_value(OnnxCall& c) {
  const OnnxAttribute* value = c.attribute("value");
  return value != nullptr ? std::get_if<EncodedTensor>(&value->value) : nullptr;
}

Results constant(OnnxCall& c) {
  const std::string name = c.wants(0) ? c.node.outputs[0] : "";
  if (const auto* x = c.find<std::int64_t>("value_int")) return value_of(c.context, *x);
  if (const auto* x = c.find<double>("value_float")) return full(c.context, {}, DType::f32, *x);
  if (const auto* x = c.find<Ints>("value_ints")) return c.constant("value", *x);
  if (const auto* x = c.find<std::vector<double>>("value_floats"))
    return c.constant("value", *x, DType::f32);
  if (const EncodedTensor* x = encoded_value(c))
    return emulate(c.context.constant(name, x->bits), x->encoding);
  return c.context.constant(name, c.get<StoredTensor>("value"));
}

Results constant_of_shape(OnnxCall& c) {
  if (const EncodedTensor* x = encoded_value(c)) {
    const Expr one = reshape(numbers_of({c.context.constant("", x->bits), x->encoding}), {});
    return Emulated{broadcast_to(one, c.context.sizes(c.input())), {x->encoding.type}};
  }
  const auto* value = c.find<StoredTensor>("value");
  if (value == nullptr) return full(c.context, c.context.sizes(c.input()), DType::f32, 0);
  if (count_of(*value) != 1) fail("its value must be one number, not ", value->type);
  return full(c.context, c.context.sizes(c.input()), value->type.dtype, element_of(*value, 0));
}

DType dtype_or(OnnxCall& c, DType absent) {
  const auto* code = c.find<std::int64_t>("dtype");
  return code != nullptr ? onnx_dtype(*code) : absent;
}

Results eye_like(OnnxCall& c) {
  const Expr x = c.input();
  if (x.rank() != 2) fail("it takes a matrix, not ", x.type());
  const Expr ones = eq(positions(x, 0) + value_of(c.context, c.integer("k", 0)), positions(x, 1));
  return cast(ones, dtype_or(c, x.dtype()));
}

/// The step's seed decides the numbers, and never the node's own.
Results random(OnnxCall& c) {
  c.ignore("seed");
  const bool like = c.node.op.ends_with("Like");
  const Shape shape = like ? c.input().shape() : as_sizes(c.get<Ints>("shape"));
  const DType dtype = dtype_or(c, like ? c.input().dtype() : DType::f32);
  if (c.node.op.starts_with("RandomNormal")) {
    return cast(gaussian(c.context, shape) * c.number("scale", 1) + c.number("mean", 0), dtype);
  }
  const double low = c.number("low", 0);
  return cast(uniform(c.context, shape) * (c.number("high", 1) - low) + low, dtype);
}

Results shape(OnnxCall& c) {
  const std::int64_t rank = c.input().rank();
  const auto bound = [&](std::int64_t at) {
    return static_cast<int>(std::clamp<std::int64_t>(at < 0 ? at + rank : at, 0, rank));
  };
  const int start = bound(c.integer("start", 0));
  const int end = std::max(start, bound(c.integer("end", rank)));
  return c.context.vector_of(part_of(c.input().shape(), start, end));
}

Results reshape_to(OnnxCall& c) {
  const Expr x = c.input();
  Shape shape = c.context.sizes(c.input(1));
  const bool zero_is_size = c.flag("allowzero");
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim] == 0 && !zero_is_size) shape[dim] = x.size(dim);
    // There, a 0 would stand for the input's size, which must then be 0 too.
    if (!zero_is_size && has_data_size(shape[dim]) && dim < x.rank() && shape[dim] != x.size(dim)) {
      c.context.graph().guards.push_back(
          {min(x.size(dim), 1), shape[dim], false, c.context.source()});
    }
  }
  return c.context.view(x, shape);
}

Results to_matrix(OnnxCall& c) {
  const Expr x = c.input();
  const std::int64_t axis = c.integer("axis", 1);
  const int dim = axis == x.rank() ? x.rank() : wrap_dim(axis, x.rank());
  return reshape(x,
                 {product(part_of(x.shape(), 0, dim)), product(part_of(x.shape(), dim, x.rank()))});
}

Results drop_dims(OnnxCall& c) {
  const std::optional<Ints> axes = c.fixed_list("axes", 1);
  if (!axes) return squeeze_ones(c.input(), all_dims(c.input()));
  return squeeze(c.input(), wrap_dims(*axes, c.input().rank()));
}

Results add_dims(OnnxCall& c) {
  const Ints axes = c.fixed_list("axes", 1).value_or(Ints());
  Shape shape = c.input().shape();
  for (const int dim : wrap_dims(axes, static_cast<int>(shape.size() + axes.size()))) {
    shape.insert(shape.begin() + dim, 1);
  }
  return reshape(c.input(), shape);
}

Results reorder(OnnxCall& c) {
  const int rank = c.input().rank();
  Ints reversed;
  for (int dim = rank; dim-- > 0;) reversed.push_back(dim);
  Dims order;
  for (const std::int64_t dim : c.integers("perm", reversed)) order.push_back(wrap_dim(dim, rank));
  return permute(c.input(), order);
}

Results split_up(OnnxCall& c) {
  const Expr x = c.input();
  const int dim = c.axis(0, x.rank());
  c.ignore("num_outputs");
  if (const std::optional<Shape> lengths = c.list("split", 1)) return split(x, dim, *lengths);
  const std::int64_t count = std::max<std::int64_t>(1, std::ssize(c.node.outputs));
  Shape lengths(count, ceil_div(x.size(dim), count));
  lengths.back() = x.size(dim) - lengths[0] * (count - 1);
  return split(x, dim, lengths);
}

}  // namespace

void add_onnx_shapes(OnnxTable& t) {
  t.insert({{"Constant", constant},
            {"ConstantOfShape", constant_of_shape},
            {"EyeLike", eye_like},
            {"RandomNormal", random},
            {"RandomNormalLike", random},
            {"RandomUniform", random},
            {"RandomUniformLike", random},
            {"Shape", shape},
            {"Reshape", reshape_to},
            {"Flatten", to_matrix},
            {"Squeeze", drop_dims},
            {"Unsqueeze", add_dims},
            {"Transpose", reorder},
            {"Split", split_up}});
  t["Identity"] = [](OnnxCall& c) { return Results(c.values); };
  t["Size"] = [](OnnxCall& c) -> Results {
    return value_of(c.context, product(c.input().shape()));
  };
  t["Range"] = [](OnnxCall& c) -> Results {
    c.ignore("stash_type");
    ImportContext& d = c.context;
    const Scalar start = d.scalar(c.input(0));
    Scalar limit = d.scalar(c.input(1));
    // The span is rounded to the inputs' type, which can change the count.
    if (c.input().dtype() == DType::f32 && start.index() == 1 && limit.index() == 1) {
      const double first = std::get<double>(start);
      limit = first + static_cast<float>(std::get<double>(limit) - first);
    }
    return range(d, start, limit, d.scalar(c.input(2)), c.input().dtype());
  };
  t["Expand"] = [](OnnxCall& c) -> Results {
    return broadcast_to(
        c.input(), broadcast_shapes(c.context, c.input().shape(), c.context.sizes(c.input(1))));
  };
  t["Tile"] = [](OnnxCall& c) -> Results { return tile(c.input(), c.context.sizes(c.input(1))); };
  t["Concat"] = [](OnnxCall& c) -> Results {
    return c.context.join(c.inputs(), c.axis(0, c.input().rank()));
  };
  t["DepthToSpace"] = [](OnnxCall& c) -> Results {
    return depth_to_space(c.input(), c.integer("blocksize", 0),
                          c.choice("mode", {"DCR", "CRD"}) == 1);
  };
  t["SpaceToDepth"] = [](OnnxCall& c) -> Results {
    return space_to_depth(c.input(), c.integer("blocksize", 0), false);
  };
}

}  // namespace koila
