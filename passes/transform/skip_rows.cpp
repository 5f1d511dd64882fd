#include "passes/transform/skip_rows.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "compiler/ops/math.h"
#include "passes/transform/liveness.h"
#include "passes/transform/rewriter.h"

namespace koila {
namespace {

/// Masks cost a few calls for each chunk. They pay where a row takes so many multiplications,
constexpr double kLeastRowWork = 1 << 17;
/// and the products with masks are this share of all the arithmetic.
constexpr double kLeastShare = 0.1;

constexpr int kAttentionRank = 5;
constexpr int kQueryDim = 3;

class RowSkipper {
 public:
  explicit RowSkipper(Graph& graph)
      : graph_(graph),
        producers_(producers_of(graph)),
        nodes_(std::exchange(graph.nodes, {})),
        liveness_(graph, nodes_, masks_, [this](ValueId id) { return early(id); }),
        emitted_(nodes_.size()),
        states_(graph.types.size(), State::right) {}

  void run() {
    liveness_.analyse();
    if (!pays()) {
      graph_.nodes = std::move(nodes_);
      return;
    }
    // Most sources, such as a table of cosines, reach no product, and would only cost selections.
    std::vector<MaskFormula> used;
    for (std::size_t n = 0; n < nodes_.size(); ++n) {
      if (nodes_[n].op->is(Builtin::matmul)) used.push_back(liveness_.skip(n).mask);
    }
    masks_.keep_only(used);
    liveness_.analyse();
    for (std::size_t n = 0; n < nodes_.size(); ++n) {
      if (!emitted_[n]) emit(n);
    }
    for (auto* named : {&graph_.outputs, &graph_.updates}) {
      for (Named& entry : *named) entry.value = current(entry.value).id;
    }
  }

 private:
  /// What a value holds where it is not read.
  enum class State : std::uint8_t { right, right_or_zero, anything };

  [[nodiscard]] bool pays() const {
    const Bindings hints = hints_of(graph_);
    double total = 0;
    double masked = 0;
    double each_row = 0;
    for (std::size_t n = 0; n < nodes_.size(); ++n) {
      if (!nodes_[n].op->flops) continue;
      const Signature s(graph_, nodes_[n]);
      const auto flops = static_cast<double>(nodes_[n].op->flops(s).evaluate(hints));
      const Liveness::Skip& skip = liveness_.skip(n);
      total += flops;
      if (!nodes_[n].op->is(Builtin::matmul) || skip.mask.is_all() || flops == 0) continue;
      masked += flops;
      each_row +=
          flops / 2 / static_cast<double>(s.in(skip.summed ? 1 : 0).shape[0].evaluate(hints));
    }
    return each_row >= kLeastRowWork && masked >= kLeastShare * total;
  }

  Expr current(ValueId id) {
    const auto found = replaced_.find(id);
    return builder_[found == replaced_.end() ? id : found->second];
  }

  /// Brings a value's nodes forward, as the labels' must be for the first layer.
  Expr early(ValueId id) {
    std::set<std::size_t> wanted;
    for (std::vector<ValueId> open{id}; !open.empty();) {
      const auto n = producers_[index(open.back())];
      open.pop_back();
      if (n && !emitted_[*n] && wanted.insert(*n).second)
        open.insert(open.end(), nodes_[*n].operands.begin(), nodes_[*n].operands.end());
    }
    for (const std::size_t n : wanted) {
      graph_.nodes.push_back(nodes_[n]);
      emitted_[n] = true;
    }
    return builder_[id];
  }

  Expr select(const MaskFormula& mask, Expr x, double otherwise) {
    const Expr condition = masks_.compute(mask, x.rank());
    return where(condition, x, scalar_like(x, otherwise));
  }

  Expr masked_product(const Node& node, const Liveness::Skip& skip) {
    std::vector<Expr> operands;
    operands.reserve(node.operands.size() + 1);
    for (const ValueId id : node.operands) operands.push_back(builder_[id]);
    const Expr mask = expand(masks_.compute(skip.mask, 1), {operands[skip.summed ? 1 : 0].size(0)});
    operands.insert(operands.begin() + 2, mask);
    return builder_.node("koila::masked_matmul", operands, {{"summed", skip.summed}});
  }

  /// Hides all keys from the other queries. An attention and its gradients do so alike.
  bool limit_queries(Node& node, const MaskFormula& queries) {
    const bool follows =
        node.op->is(Builtin::attention_grad) && limited_.contains(node.operands[4]);
    if (!follows && !masks_.varies(queries, kQueryDim)) return false;
    const Size keys = builder_[node.operands[1]].size(kQueryDim);
    // Gradients that have the same operands share a call.
    const std::string key = concat(queries.text(), keys);
    if (!limits_.contains(key)) {
      const Expr bounds = cast(masks_.compute(queries, kAttentionRank), DType::i64);
      limits_[key] = {full(builder_, {1, 1, 1, 1, keys}, DType::i64, 1.0).id, bounds.id};
    }
    node.operands.insert(node.operands.end(), {limits_[key].first, limits_[key].second});
    if (node.op->is(Builtin::attention)) limited_.insert(node.results[1]);
    return true;
  }

  void emit(std::size_t n) {
    emitted_[n] = true;
    Node node = nodes_[n];
    const Operator& op = *node.op;
    const Liveness::Skip& skip = liveness_.skip(n);
    builder_.set_source(node);
    State state = State::right;
    for (ValueId& id : node.operands) {
      state = std::max(state, states_[index(id)]);
      id = current(id).id;
    }
    if (state != State::right && !op.view) state = State::anything;

    if (op.is(Builtin::matmul) && !skip.mask.is_all()) {
      replaced_[node.results[0]] = masked_product(node, skip).id;
      state = skip.summed ? State::right : State::right_or_zero;
    } else {
      if (op.is(Builtin::softmax) && !skip.mask.is_all() && state != State::right)
        node.operands[0] = select(skip.mask, builder_[node.operands[0]], -HUGE_VAL).id;
      const bool attends = op.is(Builtin::attention) || op.is(Builtin::attention_grad);
      if (attends && limit_queries(node, skip.mask)) state = State::anything;
      if (op.is(Builtin::attention_grad)) state = State::right;
      graph_.nodes.push_back(std::move(node));
    }
    for (const ValueId id : nodes_[n].results) {
      const std::optional<MaskFormula>& kept = liveness_.cleared(id);
      const bool clears = kept && !kept->is_all() && state == State::anything;
      if (clears) replaced_[id] = select(*kept, current(id), 0).id;
      states_[index(id)] = clears ? State::right_or_zero : state;
      if (liveness_.read(id).is_all()) states_[index(id)] = State::right;
    }
  }

  Graph& graph_;
  std::vector<std::optional<std::size_t>> producers_;
  std::vector<Node> nodes_;
  Builder builder_{graph_};
  RowMasks masks_{builder_};
  Liveness liveness_;
  std::vector<bool> emitted_;
  std::vector<State> states_;
  std::map<ValueId, ValueId> replaced_;
  std::map<std::string, std::pair<ValueId, ValueId>> limits_;
  std::set<ValueId> limited_;  // the statistics of attentions that hide queries
};

}  // namespace

Graph skip_rows(Graph graph) {
  RowSkipper(graph).run();
  return remove_dead(std::move(graph));
}

}  // namespace koila
