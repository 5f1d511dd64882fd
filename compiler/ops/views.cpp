#include <algorithm>

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"

namespace koila {
namespace {

using Types = std::vector<Type>;

/// One side of a reshape, read from its first dimension to its last.
struct Side {
  const Shape& shape;
  DimFactors& dims;
  std::size_t next = 0;
  Size left = 1;  // what the current dimension has not yet given to a factor

  bool advance() {
    while (left == 1 && next < shape.size()) left = shape[next++];
    return left != 1;
  }

  void give(int factor, const Size& size) {
    dims[next - 1].push_back(factor);
    left = divide_exactly(left, size).value_or(1);
  }
};

Factors reshape_factors(const Signature& s) {
  Factors factors = s.no_factors();
  if (product(s.out().shape) == 0 || product(s.out().shape) != product(s.in(0).shape))
    return factors;
  Side from{s.in(0).shape, factors.operands[0]};
  Side to{s.out().shape, factors.results[0]};
  while (from.advance() && to.advance()) {
    if (const Size common = gcd(from.left, to.left); common != 1) {
      const int factor = factors.add(common);
      from.give(factor, common);
      to.give(factor, common);
      continue;
    }
    // Elements are dealt out anew until both sides have taken the same number of them.
    const auto spend = [&](Side& side) {
      const Size size = side.left;
      side.give(factors.add(size, Factor::Kind::whole), size);
      return size;
    };
    for (Size a = spend(from), b = spend(to); a != b;) {
      const bool from_is_behind = provably_at_most(a, b);
      if (!(from_is_behind ? from : to).advance()) return factors;
      (from_is_behind ? a : b) = from_is_behind ? a * spend(from) : b * spend(to);
    }
  }
  return factors;
}

void define_reshape(OperatorTable& table) {
  define(table,
         {.name = "aten::reshape",
          .types =
              [](const Typing& s) {
                s.operands(1, 1);
                s.same(product(s.in(0).shape), product(s.get<Shape>("shape")));
                return Types{{s.in(0).dtype, s.get<Shape>("shape")}};
              },
          .factors = reshape_factors,
          .whole = "mixes it with other dimensions",
          .gradient = [](const Backward& b) { return Gradients{reshape(b.grad(), b.x().shape())}; },
          .view = [](const Signature& s, const View& x,
                     std::size_t) { return reshaped(x, s.out().shape); },
          .builtin = Builtin::reshape,
          .samples = {{{f32({3, 4, 5})}, {{"shape", Shape{12, 5}}}},
                      {{f32({6, 4, 3})}, {{"shape", Shape{4, 1, 6, 3}}}}}});
}

void define_permute(OperatorTable& table) {
  define(
      table,
      {.name = "aten::permute",
       .types =
           [](const Typing& s) {
             s.operands(1, 1);
             Type type{s.in(0).dtype, {}};
             for (const int dim : s.dims()) type.shape.push_back(s.in(0).shape[dim]);
             if (std::ssize(type.shape) != s.rank()) fail("it must name every dimension");
             return Types{type};
           },
       .factors =
           [](const Signature& s) {
             Factors factors = s.no_factors();
             for (const int dim : s.dims()) {
               const int factor = factors.add(s.in(0).shape[dim]);
               factors.operands[0][dim] = factors.results[0][factor] = {factor};
             }
             return factors;
           },
       .gradient =
           [](const Backward& b) { return Gradients{permute(b.grad(), inverse(b.dims()))}; },
       .view = [](const Signature& s, const View& x, std::size_t) { return permuted(x, s.dims()); },
       .builtin = Builtin::permute,
       .samples = {{{f32({3, 4, 5})}, {{"dims", Shape{2, 0, 1}}}}}});
}

void define_expand(OperatorTable& table) {
  define(table, {.name = "aten::expand",
                 .types =
                     [](const Typing& s) {
                       s.operands(1, 1);
                       const Shape& shape = s.get<Shape>("shape");
                       s.same(s.broadcast(shape, s.in(0).shape), shape);
                       return Types{{s.in(0).dtype, shape}};
                     },
                 .factors = [](const Signature& s) { return s.parallel(s.out().shape); },
                 .gradient = [](const Backward& b) { return Gradients{b.grad()}; },
                 .view =
                     [](const Signature& s, const View& x, std::size_t) {
                       View view = with_rank(x, s.out().shape.size());
                       for (std::size_t d = 0; d < view.shape.size(); ++d) {
                         if (view.shape[d] == 1) view.strides[d] = 0;
                       }
                       view.shape = s.out().shape;
                       return view;
                     },
                 .builtin = Builtin::expand,
                 .samples = {{{f32({4, 1})}, {{"shape", Shape{3, 4, 5}}}}}});
}

Type with_size(Type type, int dim, const Size& size) {
  type.shape[dim] = size;
  return type;
}

Factors all_but_dim(const Signature& s) { return s.parallel(s.in(0).shape, {s.dim()}); }

void define_slices(OperatorTable& table) {
  define(
      table,
      {.name = "aten::narrow",
       .types =
           [](const Typing& s) {
             s.operands(1, 1);
             const Size& start = s.get<Size>("start");
             const Size& length = s.get<Size>("length");
             const Size spare = s.in(0).shape[s.dim()] - start - length;
             if (start.constant().value_or(0) < 0 || spare.constant().value_or(0) < 0) {
               fail("[", start, ", ", start + length, ") is out of range");
             }
             return Types{with_size(s.in(0), s.dim(), length)};
           },
       .factors = all_but_dim,
       .whole = "takes a part of it",
       .gradient =
           [](const Backward& b) {
             const Size& start = b.get<Size>("start");
             const Size after = b.x().size(b.dim()) - start - b.get<Size>("length");
             return Gradients{pad(b.grad(), b.dim(), start, after)};
           },
       .view =
           [](const Signature& s, const View& x, std::size_t) {
             return narrowed(x, s.dim(), s.get<Size>("start"), s.get<Size>("length"));
           },
       .builtin = Builtin::narrow,
       .samples = {{{f32({3, 6})}, {{"dim", Size(1)}, {"start", Size(1)}, {"length", Size(3)}}}}});
  define(table, {.name = "aten::split",
                 .types =
                     [](const Typing& s) {
                       s.operands(1, 1);
                       Types types;
                       Size total;
                       for (const Size& length : s.get<Shape>("lengths")) {
                         types.push_back(with_size(s.in(0), s.dim(), length));
                         total = total + length;
                       }
                       s.same(s.in(0).shape[s.dim()], total);
                       return types;
                     },
                 .factors = all_but_dim,
                 .whole = "takes parts of it",
                 .gradient =
                     [](const Backward& b) {
                       std::vector<Expr> parts;
                       parts.reserve(b.node().results.size());
                       for (std::size_t i = 0; i < b.node().results.size(); ++i)
                         parts.push_back(b.grad(i));
                       return Gradients{cat(parts, b.dim())};
                     },
                 .view =
                     [](const Signature& s, const View& x, std::size_t result) {
                       const Shape& lengths = s.get<Shape>("lengths");
                       Size start;
                       for (std::size_t i = 0; i < result; ++i) start = start + lengths[i];
                       return narrowed(x, s.dim(), start, lengths[result]);
                     },
                 .builtin = Builtin::split,
                 .samples = {{{f32({3, 6})}, {{"dim", Size(1)}, {"lengths", Shape{1, 2, 3}}}}}});
}

}  // namespace

void define_views(OperatorTable& table) {
  define_reshape(table);
  define_permute(table);
  define_expand(table);
  define_slices(table);
  define(table, {.name = "aten::detach",
                 .types =
                     [](const Typing& s) {
                       s.operands(1, 1);
                       return Types{s.in(0)};
                     },
                 .factors = [](const Signature& s) { return s.parallel(s.out().shape); },

                 .view = [](const Signature&, const View& x, std::size_t) { return x; },
                 .stops_gradient = true,
                 .samples = {{{f32({3, 4})}}}});
}

Expr detach(Expr x) { return x.builder->node("aten::detach", {x}); }

Expr reshape(Expr x, const Shape& shape) {
  return shape == x.shape() ? x : x.builder->node("aten::reshape", {x}, {{"shape", shape}});
}

Expr permute(Expr x, const Dims& dims) {
  Dims wrapped;
  for (const int dim : dims) wrapped.push_back(wrap_dim(dim, x.rank()));
  if (wrapped == all_dims(x)) return x;
  return x.builder->node("aten::permute", {x}, {{"dims", shape_of(wrapped)}});
}

Expr transpose(Expr x, int a, int b) {
  Dims dims = all_dims(x);
  std::swap(dims[wrap_dim(a, x.rank())], dims[wrap_dim(b, x.rank())]);
  return permute(x, dims);
}

Expr expand(Expr x, const Shape& shape) {
  return shape == x.shape() ? x : x.builder->node("aten::expand", {x}, {{"shape", shape}});
}

Expr narrow(Expr x, int dim, const Size& start, const Size& length) {
  if (start == 0 && length == x.size(dim)) return x;
  // A sweep's own slices are in range by construction, and any other gets a guard.
  const auto symbols = (start + length).symbols();
  if (std::ranges::none_of(symbols,
                           [](const Symbol& symbol) { return symbol.name().starts_with('$'); }) &&
      !(x.builder->assume_at_most(0, start) &&
        x.builder->assume_at_most(start + length, x.size(dim)))) {
    fail(x.builder->source(), " takes [", start, ", ", start + length, ") from dimension ", dim,
         " of ", x.type());
  }
  return x.builder->node(
      "aten::narrow", {x},
      {{"dim", Size(wrap_dim(dim, x.rank()))}, {"start", start}, {"length", length}});
}

std::vector<Expr> split(Expr x, int dim, const Shape& lengths) {
  if (lengths == Shape{x.size(dim)}) return {x};
  return x.builder->nodes("aten::split", {x},
                          {{"dim", Size(wrap_dim(dim, x.rank()))}, {"lengths", lengths}});
}

Expr unsqueeze(Expr x, int dim) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + wrap_dim(dim, x.rank() + 1), 1);
  return reshape(x, shape);
}

Expr with_rank(Expr x, int rank) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - x.rank(), 1);
  return reshape(x, shape);
}

Expr squeeze(Expr x, int dim) { return squeeze(x, Dims{dim}); }

Expr squeeze(Expr x, const Dims& dims) {
  std::vector<bool> dropped(x.rank());
  for (const int dim : dims) {
    x.builder->require_equal(x.size(dim), 1);
    dropped[wrap_dim(dim, x.rank())] = true;
  }
  Shape shape;
  for (int d = 0; d < x.rank(); ++d) {
    if (!dropped[d]) shape.push_back(x.size(d));
  }
  return reshape(x, shape);
}

Dims all_dims(Expr x) { return row_major(x.rank()); }

}  // namespace koila
