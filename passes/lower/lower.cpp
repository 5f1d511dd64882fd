#include "passes/lower/lower.h"

#include <algorithm>

#include "passes/lower/fuser.h"
#include "passes/lower/reuse.h"
#include "runtime/plan/unused_outputs.h"

namespace koila {
namespace {

class NodeLowering final : public Lowering {
 public:
  NodeLowering(Values& values, const Node& node)
      : Lowering(values.graph(), node), values_(values) {}

  View operand(std::size_t i) override { return values_.view(node().operands[i]); }
  View operand(std::size_t i, const Order& order) override {
    return values_.dense(node().operands[i], order);
  }
  [[nodiscard]] bool repeats(std::size_t i) const override {
    const std::vector<Node>& nodes = values_.graph().nodes;
    for (std::size_t n = values_.position(node().results[0]); n-- > 0;) {
      if (nodes[n].op == node().op) return nodes[n].operands[i] == node().operands[i];
      if (nodes[n].op->is(Builtin::sweep) || nodes[n].op->is(Builtin::pause)) break;
    }
    return false;
  }
  std::optional<Order> preferred(std::size_t i) override {
    return values_.preferred(node().results[i]);
  }

  Destination result(std::size_t i, const Order& order, Accepts accepts) override {
    return values_.destination(node().results[i], order, accepts, node().op->overwrites);
  }

  void copy(const View& to, const View& from) override {
    values_.copy(to, from, out().dtype, label(node()));
  }

  void call(std::string op, std::vector<Argument> arguments, const Size& scratch) override {
    values_.append(Call{std::move(op), std::move(arguments), {}, scratch, flops(), label(node())});
  }

  void call_returning(std::string op, std::vector<Argument> arguments,
                      const Size& scratch) override {
    std::vector<View> results;
    for (const ValueId id : node().results) {
      results.push_back(values_.temporary(id, row_major(values_.graph().type(id).shape.size())));
      values_.set(id, results.back());
    }
    values_.append(
        Call{std::move(op), std::move(arguments), results, scratch, flops(), label(node())});
  }

 private:
  [[nodiscard]] Size flops() const { return node().op->flops ? node().op->flops(*this) : 0; }

  Values& values_;
};

View whole_buffer(std::size_t id, const Shape& shape) {
  return {static_cast<BufferId>(id), 0, shape, dense_strides(shape, row_major(shape.size()))};
}

/// One node for `first` and the later ones that differ from it only in what they make.
Node join_siblings(const Values& values, const Node& first, std::set<const Node*>& joined) {
  Node together = first;
  auto& all = std::get<Shape>(together.attributes.at("of"));
  for (const std::size_t position : values.readers(first.operands[0])) {
    const Node& other = values.graph().nodes[position];
    if (&other <= &first || other.op != first.op || other.operands != first.operands) continue;
    Attributes attributes = other.attributes;
    const Size of = std::get<Shape>(attributes.at("of")).at(0);
    attributes["of"] = first.attributes.at("of");
    if (attributes != first.attributes || std::ranges::count(all, of) > 0) continue;
    all.push_back(of);
    together.results.push_back(other.results[0]);
    joined.insert(&other);
  }
  return together;
}

class ScheduleLowering {
 public:
  explicit ScheduleLowering(const Graph& graph)
      : graph_(graph), temporaries_{interface_of(graph).size()} {}

  Schedule run() {
    Values values(graph_, schedule_.body, temporaries_,
                  [&](std::size_t number, const std::optional<Order>&) {
                    const Leaf& leaf = graph_.leaves[number];
                    const Type& type = graph_.type(leaf.value);
                    View view = whole_buffer(number, type.shape);
                    if (leaf.role == Role::gradient || leaf.role == Role::input_gradient) {
                      values.fill(view, 0.0, type.dtype, label(leaf.name, Phase::backward));
                    }
                    return view;
                  });
    lower_block(values, schedule_.body);
    for (const Leaf& leaf : graph_.leaves) values.view(leaf.value);  // a gradient that stays zero
    schedule_.temporaries = std::move(temporaries_.buffers);
    reuse_buffers(schedule_, temporaries_.first_id, temporaries_.overwriters);
    return std::move(schedule_);
  }

 private:
  void lower_block(Values& values, Block& block) {
    Fuser fuser(values);
    std::set<const Node*> joined;
    values.make_ready = [&](ValueId id) { fuser.flush(id); };
    for (const Node& node : values.graph().nodes) {
      if (joined.contains(&node)) continue;
      if (node.op->is_free() || node.op->is(Builtin::empty)) continue;
      if (Fuser::takes(node)) {
        fuser.add(node);
        continue;
      }
      fuser.flush_all();
      if (node.op->is(Builtin::sweep)) {
        lower_sweep(values, node, block);
      } else if (node.op->is(Builtin::pause)) {
        block.emplace_back(Pause{});
        for (std::size_t i = 0; i < node.results.size(); ++i) {
          values.set(node.results[i],
                     whole_buffer(graph_.leaves.size() + i, graph_.type(node.results[i]).shape));
        }
      } else if (node.op->joins) {
        const Node together = join_siblings(values, node, joined);
        NodeLowering lowering(values, together);
        node.op->lower(lowering);
      } else {
        NodeLowering lowering(values, node);
        node.op->lower(lowering);
      }
    }
    fuser.flush_all();
    values.make_ready = [](ValueId) {};
  }

  void lower_sweep(Values& outer, const Node& node, Block& block) {
    const Signature signature(outer.graph(), node);
    Sweep sweep{schedule_.sweep_count++, signature.get<std::string>("index"),
                signature.get<Size>("extent"), signature.get<std::string>("barrier")};
    if (signature.flag("pipelined")) sweep.kind = Sweep::Kind::pipelined;
    Values inner(*node.body, sweep.body, temporaries_,
                 [&](std::size_t number, const std::optional<Order>& wish) {
                   return outer.view(node.operands[number], wish);
                 });
    lower_block(inner, sweep.body);
    block.emplace_back(std::move(sweep));
  }

  const Graph& graph_;
  Temporaries temporaries_;
  Schedule schedule_;
};

}  // namespace

std::vector<Buffer> interface_of(const Graph& graph) {
  std::vector<Buffer> buffers;
  for (const Leaf& leaf : graph.leaves) {
    const Type& type = graph.type(leaf.value);
    buffers.push_back({.name = leaf.name,
                       .role = leaf.role,
                       .dtype = type.dtype,
                       .shape = type.shape,
                       .aliases = leaf.aliases,
                       .reached_by = leaf.reached_by,
                       .batch_axis = leaf.batch_axis.value_or(0)});
  }
  for (const Node& node : graph.nodes) {
    for (std::size_t i = 0; node.op->is(Builtin::pause) && i < node.operands.size(); ++i) {
      Buffer gradient = buffers[std::ranges::find(graph.leaves, node.operands[i], &Leaf::value) -
                                graph.leaves.begin()];
      gradient.role = Role::output_gradient;
      buffers.push_back(std::move(gradient));
    }
    if (node.op->is(Builtin::pause) && node.results.size() > node.operands.size()) {
      const Type& flags = graph.type(node.results.back());
      buffers.push_back(
          {std::string(kUnusedOutputs), Role::output_gradient, flags.dtype, flags.shape});
    }
  }
  return buffers;
}

Schedule lower(const Graph& graph) { return ScheduleLowering(graph).run(); }

}  // namespace koila
