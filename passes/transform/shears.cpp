#include "passes/transform/shears.h"

#include <algorithm>

#include "compiler/ops/math.h"
#include "passes/transform/rewriter.h"

namespace koila {
namespace {

struct Padded {
  Expr inside;
  Size before;
  Size after;
  double border = 0;
};

/// x as one value between literals along `dim`, if it is that.
std::optional<Padded> as_padded(Rewriter& r, Expr x, int dim) {
  const auto node = r.made_by(x, Builtin::cat);
  if (!node || r.signature(*node).dim() != dim) return std::nullopt;
  std::optional<Expr> inside;
  std::optional<double> border;
  Size before;
  for (std::size_t i = 0; i < node->operands.size(); ++i) {
    const Expr part = r.operand(*node, i);
    const auto number = r.number(part);
    if (number ? border && *border != *number : inside.has_value()) return std::nullopt;
    if (number) border = number;
    if (!number) inside = part;
    if (!inside) before = before + part.size(dim);
  }
  if (!inside || !border) return std::nullopt;
  return Padded{*inside, before, x.size(dim) - before - inside->size(dim), *border};
}

/// A matrix whose elements, in order from `offset` on, are another's.
struct Reread {
  Expr source;
  Size offset;
  std::optional<double> border;  // what lies before the source, and after it
};

/// Follows x back through what keeps the order of each matrix's elements, to one with as many rows
/// of another length.
std::optional<Reread> find_reread(Rewriter& r, Expr x) {
  const int dim = x.rank() - 2;
  const Shape shape = x.shape();
  for (Reread found{x};;) {
    const Shape own = found.source.shape();
    if (std::ssize(own) <= dim || !std::equal(own.begin(), own.begin() + dim, shape.begin()))
      return std::nullopt;
    if (own.size() == shape.size() && own[dim] == shape[dim] && own.back() != shape.back())
      return found;
    const Size row = product(Shape(own.begin() + dim + 1, own.end()));
    const auto cropped = r.made_by(found.source, Builtin::narrow);
    const auto padded = as_padded(r, found.source, dim);
    if (const auto reshaped = r.made_by(found.source, Builtin::reshape)) {
      found.source = r.operand(*reshaped, 0);
    } else if (found.border) {
      return std::nullopt;  // the border could stand where elements were cropped
    } else if (cropped && r.signature(*cropped).dim() == dim) {
      found.source = r.operand(*cropped, 0);
      found.offset = found.offset + r.signature(*cropped).get<Size>("start") * row;
    } else if (padded) {
      found = {padded->inside, found.offset - padded->before * row, padded->border};
    } else {
      return std::nullopt;
    }
  }
}

std::optional<Expr> gather_shear(Rewriter& r, const Node& node) {
  if (!node.op->is(Builtin::narrow)) return std::nullopt;
  const Expr x = r.operand(node, 0);
  const int last = x.rank() - 1;
  if (last < 1 || r.signature(node).dim() != last) return std::nullopt;
  const std::optional<Reread> reread = find_reread(r, x);
  if (!reread) return std::nullopt;
  const Padded rows = as_padded(r, reread->source, last).value_or(Padded{reread->source});

  // Element (i, j) is in column `first + i * slope + j` of row i. Beyond either end of that row it
  // is in a neighbour, where only the border will do.
  const Shape shape = r.result(node).shape();
  const Size first = reread->offset + r.signature(node).get<Size>("start") - rows.before;
  const Size slope = x.size(last) - reread->source.size(last);
  const Size length = rows.inside.size(last);
  const auto at_most = [&](const Size& a, const Size& b) {
    Size slack = b - a;
    for (const Symbol symbol : slack.symbols()) {
      // An empty result has nothing to get wrong.
      if (provably_at_most(1, symbol) || product(shape).substitute(symbol, 0) != 0) continue;
      slack = slack.substitute(symbol, Size(symbol) + 1);
    }
    return provably_at_most(0, slack);
  };
  const auto stays_within = [&](const Size& margin) {
    const Size ending = first + (shape[last - 1] - 1) * slope;
    return at_most(-margin, first) && at_most(first + shape[last], length + margin) &&
           at_most(-margin, ending) && at_most(ending + shape[last], length + margin);
  };
  const bool is_inside = stays_within(0);
  const bool has_one_border = reread->border.value_or(rows.border) == rows.border;
  if (!is_inside &&
      !(has_one_border && at_most(1, length) && stays_within(rows.before + rows.after)))
    return std::nullopt;

  const auto places = [&](int dim) {
    Shape along(shape.size(), 1);
    along[dim] = shape[dim];
    return reshape(arange(r.builder(), shape[dim]), along);
  };
  Expr start = places(last - 1) * scalar_like(places(0), slope) + scalar_like(places(0), first);
  // An index that all samples shared would be made whole, ahead of the loop over them.
  if (last > 1) start = start + places(0) * 0.0;
  const Expr column = start + places(last);
  const Expr index = is_inside ? column : clamp_index(column, length);
  const Expr picked = gather(rows.inside, last, expand(index, shape));
  return is_inside ? picked : where(eq(index, column), picked, scalar_like(picked, rows.border));
}

}  // namespace

Graph expose_shears(Graph graph) { return Rewriter::run(std::move(graph), gather_shear); }

}  // namespace koila
