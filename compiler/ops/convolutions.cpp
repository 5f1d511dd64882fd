// A convolution and its two gradients. A transposed convolution is the input gradient, and the
// three are closed under differentiation.

#include "compiler/ops/families.h"
#include "compiler/ops/window.h"
#include "runtime/cost/scratch.h"

namespace koila {
namespace {

/// The shapes of the forward convolution that a node is a part of.
struct Shapes {
  Shape x;
  Shape weight;
  Shape y;
};

Shapes shapes_of(const Signature& s, ConvPart part) {
  if (part == ConvPart::forward) return {s.in(0).shape, s.in(1).shape, s.out().shape};
  if (part == ConvPart::input_grad) return {s.out().shape, s.in(1).shape, s.in(0).shape};
  return {s.in(0).shape, s.out().shape, s.in(1).shape};
}

Shape output_shape(const Typing& s, const Shape& x, const Shape& weight) {
  const Window window = window_of(s);
  const std::int64_t groups = s.integer("groups");
  if (std::ssize(x) != s.rank() || weight.size() != x.size()) fail("the ranks differ");
  if (groups < 1 || !divide_exactly(weight[0], groups)) fail("there cannot be ", groups, " groups");
  s.same(x[1], weight[1] * groups);
  Shape y{x[0], weight[0]};
  for (std::size_t d = 2; d < x.size(); ++d)
    y.push_back(window_count(window, d - 2, x[d], weight[d]));
  return y;
}

std::vector<Type> conv_types(const Typing& s, ConvPart part) {
  s.operands(2, part == ConvPart::forward ? 3 : 2);
  const DType dtype = s.floating({0, 1, 2});
  if (part == ConvPart::forward) {
    const Shape y = output_shape(s, s.in(0).shape, s.in(1).shape);
    if (s.arity() == 3) s.same(s.in(2).shape, Shape{y[1]});
    return {{dtype, y}};
  }
  const Shape& shape = s.get<Shape>("shape");
  if (part == ConvPart::input_grad) {
    s.same(s.in(0).shape, output_shape(s, shape, s.in(1).shape));
  } else {
    s.same(s.in(1).shape, output_shape(s, s.in(0).shape, shape));
  }
  return {{dtype, shape}};
}

/// None if the kernel's size is not a number.
std::optional<Reach> reach_of(const Signature& s, ConvPart part, int dim) {
  const Window window = window_of(s);
  const auto kernel = shapes_of(s, part).weight[dim].constant();
  if (!kernel) return std::nullopt;
  return Reach{window.stride[dim - 2], window.padding[dim - 2],
               ((*kernel - 1) * window.dilation[dim - 2]) + 1};
}

Factors conv_factors(const Signature& s, ConvPart part) {
  Factors factors = s.no_factors();
  const bool sums = part == ConvPart::weight_grad;
  const Factor::Kind kind = sums ? Factor::Kind::reduce : Factor::Kind::parallel;
  DimFactors& first = factors.operands[0];
  DimFactors& other = sums ? factors.operands[1] : factors.results[0];
  first[0] = other[0] = {factors.add(s.in(0).shape[0], kind)};

  const Shapes shapes = shapes_of(s, part);
  const bool backward = part == ConvPart::input_grad;
  for (int dim = 2; dim < s.rank(); ++dim) {
    if (const auto reach = reach_of(s, part, dim)) {
      Factor& places = add_places(factors, dim, shapes.x[dim], shapes.y[dim], *reach, backward,
                                  backward ? other : first, {backward ? &first : &other});
      places.kind = kind;
    }
  }
  return factors;
}

std::vector<Expr> conv_tile(const Signature& s, ConvPart part, const Tile& tile) {
  const Reach reach = reach_of(s, part, tile.dim).value();
  Attributes attributes = unpadded(s, tile);
  std::vector<Expr> operands = tile.operands;
  Builder& builder = *operands[0].builder;
  if (part != ConvPart::input_grad) {
    operands[0] = reach.under_places(tile);
    return builder.nodes(s.node().op->name, operands, attributes);
  }
  std::get<Shape>(attributes["shape"])[tile.dim] = reach.wide_length(tile);
  return {reach.owned(tile, builder.node(s.node().op->name, operands, attributes))};
}

/// Another part of the same convolution.
Expr sibling(const Backward& b, std::string_view op, Expr first, Expr second,
             const Shape& shape = {}) {
  Attributes attributes = b.node().attributes;
  attributes.erase("shape");
  if (!shape.empty()) attributes["shape"] = shape;
  return first.builder->node(op, {first, second}, attributes);
}

Gradients forward_gradient(const Backward& b) {
  std::optional<Expr> bias;
  if (b.arity() == 3) {
    Dims others = all_dims(b.y());
    others.erase(others.begin() + 1);
    bias = reshape(sum(b.grad(), others), b.x(2).shape());
  }
  const Expr weight = sibling(b, "koila::conv_weight_grad", b.x(0), b.grad(), b.x(1).shape());
  return {sibling(b, "koila::conv_input_grad", b.grad(), b.x(1), b.x(0).shape()), weight, bias};
}

Gradients transposed_gradient(const Backward& b) {
  const Expr weight = sibling(b, "koila::conv_weight_grad", b.grad(), b.x(0), b.x(1).shape());
  return {sibling(b, "koila::conv", b.grad(), b.x(1)), weight};
}

void lower_conv(Lowering& l, ConvPart part) {
  const Order activations = channels_last(l.rank());
  const Order weights = row_major(l.rank());
  const bool sums = part == ConvPart::weight_grad;
  const View first = l.operand(0, activations);
  const View second = l.operand(1, sums ? activations : weights);
  const Destination out = l.result(0, sums ? weights : activations, {nullptr, sums});
  std::vector<Argument> arguments{out.view, first, second};
  if (part == ConvPart::forward) {
    arguments.push_back(l.arity() == 3 ? Argument(l.operand(2, {0})) : Argument());
  }
  arguments.insert(arguments.end(), {l.get<Shape>("stride"), l.get<Shape>("padding"),
                                     l.get<Shape>("dilation"), l.get<Size>("groups")});
  if (sums) arguments.emplace_back(out.add);
  const Shapes shapes = shapes_of(l, part);
  l.call(l.node().op->name, std::move(arguments),
         conv_scratch(part, l.out().dtype, shapes.x, shapes.weight, shapes.y, l.integer("groups")));
}

Attributes conv_attributes(const Window& window, std::int64_t groups, const Shape& shape = {}) {
  Attributes attributes = attributes_of(window);
  attributes["groups"] = Size(groups);
  if (!shape.empty()) attributes["shape"] = shape;
  return attributes;
}

void define_part(OperatorTable& table, std::string name, ConvPart part,
                 std::function<Gradients(const Backward&)> gradient, std::vector<Sample> samples) {
  define(table,
         {.name = std::move(name),
          .types = [=](const Typing& s) { return conv_types(s, part); },
          .factors = [=](const Signature& s) { return conv_factors(s, part); },
          .whole = "reads neighbours along it",
          .gradient = std::move(gradient),
          .flops =
              [=](const Signature& s) {
                Shapes shapes = shapes_of(s, part);
                shapes.weight[0] = 2;
                return product(shapes.y) * product(shapes.weight);
              },
          .combiner = Sink::sum,
          .tile = [=](const Signature& s, const Tile& tile) { return conv_tile(s, part, tile); },
          .lower = [=](Lowering& l) { lower_conv(l, part); },
          .samples = std::move(samples)});
}

}  // namespace

void define_convolutions(OperatorTable& table) {
  const Window window{{2, 1}, {1, 2}, {1, 2}};
  const Type x = f32({3, 4, 8, 7});
  const Type weight = f32({6, 2, 3, 3});
  const Type y = f32({3, 6, 4, 7});
  define_part(table, "koila::conv", ConvPart::forward, forward_gradient,
              {{{x, weight, f32({6})}, conv_attributes(window, 2)},
               {{f32({3, 2, 9}), f32({4, 2, 2})}, conv_attributes({{3}, {0}, {1}}, 1)},
               {{f32({3, 2, 5, 4, 6}), f32({3, 2, 3, 3, 3})},
                conv_attributes({{1, 1, 1}, {1, 1, 1}, {1, 1, 1}}, 1)}});
  define_part(table, "koila::conv_input_grad", ConvPart::input_grad, transposed_gradient,
              {{{y, weight}, conv_attributes(window, 2, x.shape)}});
  define_part(table, "koila::conv_weight_grad", ConvPart::weight_grad, {},
              {{{x, y}, conv_attributes(window, 2, weight.shape)}});
}

Expr conv(Expr x, Expr weight, std::optional<Expr> bias, const Window& window,
          std::int64_t groups) {
  std::vector<Expr> operands{x, weight};
  if (bias) operands.push_back(*bias);
  return x.builder->node("koila::conv", operands, conv_attributes(window, groups));
}

Expr conv_transpose(Expr x, Expr weight, std::optional<Expr> bias, const Window& window,
                    std::int64_t groups, const std::vector<std::int64_t>& output_padding) {
  const std::size_t spatial = window.stride.size();
  if (x.rank() != std::ssize(window.stride) + 2 || window.padding.size() != spatial ||
      window.dilation.size() != spatial || output_padding.size() != spatial) {
    fail("a transposed convolution of ", x.type(), " has a window of the wrong rank");
  }
  Shape shape{x.size(0), weight.size(1) * groups};
  for (int d = 0; d < std::ssize(window.stride); ++d) {
    shape.push_back((x.size(d + 2) - 1) * window.stride[d] - Size(window.padding[d]) * 2 +
                    (weight.size(d + 2) - 1) * window.dilation[d] + output_padding[d] + 1);
    // Output padding of a stride or more reads places beyond the input, which are zeros.
    const Size places = window_count(window, d, shape.back(), weight.size(d + 2));
    if (window.stride[d] > 0) x = pad(x, d + 2, 0, places - x.size(d + 2));
  }
  const Expr y = x.builder->node("koila::conv_input_grad", {x, weight},
                                 conv_attributes(window, groups, shape));
  Shape channels(spatial + 1, 1);
  channels[0] = shape[1];
  return bias ? y + reshape(*bias, channels) : y;
}

}  // namespace koila
