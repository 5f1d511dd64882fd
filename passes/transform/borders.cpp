#include "passes/transform/borders.h"

#include <algorithm>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"
#include "passes/transform/rewriter.h"

namespace koila {
namespace {

using Better = std::optional<Expr>;

/// A dimension that a window runs along, in a tensor of this rank.
struct Axis {
  std::size_t rank = 0;
  int dim = 0;
  Size size;
  bool operator==(const Axis&) const = default;
};

class Borders {
 public:
  explicit Borders(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      if (!node.op->tile) continue;
      for (const Factor& factor : factors_of(graph, node).factors) {
        if (!factor.window) continue;
        for (const ValueId id : {node.operands[0], node.results[0]}) {
          const Axis axis = axis_of(graph.type(id).shape, *factor.window);
          if (std::ranges::count(axes_, axis) == 0) axes_.push_back(axis);
        }
      }
    }
  }

  [[nodiscard]] bool empty() const { return axes_.empty(); }

  Better operator()(Rewriter& r, const Node& node) const {
    if (node.op->is(Builtin::narrow)) return crop(r, node);
    return node.op->is(Builtin::cat) ? padding(r, node) : std::nullopt;
  }

 private:
  static Axis axis_of(const Shape& shape, int dim) { return {shape.size(), dim, shape[dim]}; }

  /// A border is narrower than what it surrounds, or the halo would be most of the tensor.
  Better as_slide(Expr x, Expr y, int dim, const Size& offset, double border) const {
    const auto growth = (y.size(dim) - x.size(dim)).constant();
    const auto is_spatial = [&](Expr value) {
      return std::ranges::count(axes_, axis_of(value.shape(), dim)) > 0;
    };
    if (!offset.constant() || !growth || !(is_spatial(x) || is_spatial(y)) ||
        std::abs(*growth) >= x.builder->hint(min(x.size(dim), y.size(dim)))) {
      return std::nullopt;
    }
    return slide(x, dim, *offset.constant(), y.size(dim), border);
  }

  Better crop(Rewriter& r, const Node& node) const {
    const Signature s = r.signature(node);
    return as_slide(r.operand(node, 0), r.result(node), s.dim(), s.get<Size>("start"), 0);
  }

  Better padding(Rewriter& r, const Node& node) const {
    const int dim = r.signature(node).dim();
    Better inside;
    std::optional<double> border;
    Size before;
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      const Expr part = r.operand(node, i);
      const auto number = r.number(part);
      if (number ? border && *border != *number : inside.has_value()) return std::nullopt;
      if (number) {
        border = number;
        if (!inside) before = before + part.size(dim);
      } else {
        inside = part;
      }
    }
    if (!inside || !border) return std::nullopt;
    return as_slide(*inside, r.result(node), dim, -before, *border);
  }

  std::vector<Axis> axes_;
};

}  // namespace

Graph expose_borders(Graph graph) {
  const Borders borders(graph);
  if (borders.empty()) return graph;
  return Rewriter::run(std::move(graph), borders);
}

}  // namespace koila
