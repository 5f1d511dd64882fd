#pragma once

// Which elements of each value of a step matter. A pass forwards finds where values are zero, and a
// pass backwards where they are read: not where they are selected away, hidden from attention, or
// multiplied by zero.

#include <functional>
#include <optional>
#include <vector>

#include "compiler/ir/operator.h"
#include "passes/transform/row_masks.h"

namespace koila {

/// Masks come only from values that the step can compute first, with no product and no parameter.
class Liveness {
 public:
  /// What a node does about the rows that do not matter.
  struct Skip {
    /// The rows that a product or attention computes, or the elements that a softmax sees.
    MaskFormula mask = MaskFormula::all();
    bool summed = false;  // a product's mask runs along its sum
  };

  /// `early` gives such a value when a mask is computed. `nodes` are the graph's.
  Liveness(const Graph& graph, const std::vector<Node>& nodes, RowMasks& masks,
           std::function<Expr(ValueId)> early);

  void analyse();

  [[nodiscard]] const Skip& skip(std::size_t node) const { return skips_[node]; }
  /// Outside this, a value may hold anything.
  [[nodiscard]] const MaskFormula& read(ValueId id) const { return read_[index(id)]; }
  /// If it may not, as when it is multiplied by zero: where it must be right. The rest is set to 0.
  [[nodiscard]] const std::optional<MaskFormula>& cleared(ValueId id) const {
    return cleared_[index(id)];
  }

 private:
  enum class Origin : std::uint8_t { constants, inputs, late };

  /// The keys that a limit lets the `queries` see, and all that those see in turn.
  struct Reach {
    ValueId keys{};
    ValueId bounds{};
    MaskFormula queries;
    MaskFormula seen;
  };

  [[nodiscard]] const Shape& shape(ValueId id) const { return graph_.type(id).shape; }
  [[nodiscard]] const Node* producer(ValueId id) const;
  [[nodiscard]] bool is_early(ValueId id) const { return origins_[index(id)] != Origin::late; }
  [[nodiscard]] Port operand(std::size_t n, std::size_t i) const;
  [[nodiscard]] Port result(std::size_t n, std::size_t i = 0) const;

  MaskFormula where_is(ValueId id, bool truth);
  MaskFormula picked(const Node& node);
  MaskFormula unmasked(const std::string& key, const Shape& scores, int dim, bool alone, bool safe,
                       const std::function<Expr()>& bias);
  [[nodiscard]] bool is_plain_score(ValueId id) const;
  MaskFormula softmax_sees(const Node& node);
  MaskFormula within_limit(ValueId keys, ValueId bounds, const MaskFormula& queries);
  MaskFormula seen_keys(const Node& node, const MaskFormula& queries);

  MaskFormula nonzero_of(std::size_t n, std::size_t i);
  MaskFormula nonzero_pointwise(std::size_t n);
  void require(ValueId id, const MaskFormula& mask);
  void require_finite(ValueId id, const MaskFormula& mask);
  void read_operands(std::size_t n);
  void read_pointwise(std::size_t n);
  void read_product(std::size_t n);
  void read_attention(std::size_t n);

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  RowMasks& masks_;
  std::function<Expr(ValueId)> early_;
  Bindings hints_;
  std::vector<Factors> factors_;
  std::vector<const Node*> producers_;
  std::vector<Origin> origins_;

  std::vector<MaskFormula> nonzero_;
  std::vector<MaskFormula> read_;
  std::vector<bool> finite_;
  std::vector<std::optional<MaskFormula>> cleared_;
  std::vector<Skip> skips_;
  std::vector<Reach> reaches_;
};

}  // namespace koila
