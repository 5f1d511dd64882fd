#include "passes/lower/fuser.h"

#include <algorithm>

#include "compiler/ops/effects.h"

namespace koila {

bool Fuser::takes(const Node& node) {
  return node.op->is_pointwise() || node.op->is(Builtin::reduce) || merge_of(node);
}

void Fuser::add(const Node& node) {
  if (const auto merge = merge_of(node)) {
    add_store(node, *merge);
  } else if (node.op->is_pointwise()) {
    add_pointwise(node);
  } else {
    add_reduction(node);
  }
}

Fuser::Place Fuser::find(const Shape& shape, DType compute) {
  return std::ranges::find_if(groups_, [&](const Group& group) {
    return group.program.compute() == compute && group.program.shape() == shape;
  });
}

/// The call that a node joins, with each operand either in it or already in memory.
Fuser::Place Fuser::open(const Node& node, const std::vector<ValueId>& operands, const Shape& shape,
                         DType compute, std::optional<BufferId> target) {
  for (const ValueId id : operands) {
    const auto group = find(shape, compute);
    if (!values_.literal(id) && (group == groups_.end() || !group->members.contains(id)))
      values_.view(id);
  }
  auto group = find(shape, compute);
  if (group != groups_.end()) {
    const auto waiting = std::ranges::count_if(
        group->members, [](const auto& member) { return member.second.readers_left > 0; });
    if (group->program.has_room(waiting) && !(target && group->program.writes(*target)))
      return group;
    flush(group);
  }
  return groups_.insert(groups_.end(), {MapProgram(shape, compute), label(node)});
}

MapProgram::Register Fuser::load(Group& group, ValueId id) {
  if (const auto member = group.members.find(id); member != group.members.end()) {
    --member->second.readers_left;
    return member->second.value;
  }
  const auto literal = values_.literal(id);
  return literal ? group.program.constant(*literal) : group.program.input(values_.view(id));
}

void Fuser::add_pointwise(const Node& node) {
  const Graph& graph = values_.graph();
  const ValueId result = node.results[0];
  const Type& type = graph.type(result);
  // A cast is the conversion that loading its operand does.
  const auto opcode = node.op->opcode;
  const DType compute = compute_type(opcode ? graph.type(node.operands.back()).dtype : type.dtype);
  const auto group = open(node, node.operands, type.shape, compute, {});
  std::vector<MapProgram::Register> operands;
  operands.reserve(node.operands.size());
  for (const ValueId id : node.operands) operands.push_back(load(*group, id));
  group->members[result] = {opcode ? group->program.instruction(*opcode, operands) : operands[0],
                            values_.reader_count(result)};

  // Narrow integers wrap, booleans saturate and casts round only when they are stored.
  const bool logical = opcode && (*opcode == Opcode::where || *opcode == Opcode::logical_not ||
                                  *opcode == Opcode::isnan || *opcode == Opcode::isinf ||
                                  (*opcode >= Opcode::maximum && *opcode <= Opcode::logical_xor));
  const bool exact =
      type.dtype == compute || (is_floating(type.dtype) ? opcode.has_value() : logical);
  if (!exact) flush(group);
}

void Fuser::add_reduction(const Node& node) {
  const Type& type = values_.graph().type(node.operands[0]);
  const ValueId result = node.results[0];
  const Sink combiner = node.op->combiner.value_or(Sink::sum);
  const Destination out =
      values_.destination(result, row_major(type.shape.size()), {any_strides, true}, false);
  values_.forget(result);  // until the call is emitted
  const auto group =
      open(node, node.operands, type.shape, compute_type(type.dtype), out.view.buffer);
  group->program.output(out.view, load(*group, node.operands[0]),
                        out.add ? into(combiner) : combiner);
  group->reductions[result] = out.view;
}

void Fuser::add_store(const Node& node, Sink merge) {
  const ValueId value = node.operands[1];
  const auto is_member = [&](const Group& group) { return group.members.contains(value); };
  if (values_.is_done(node) ||
      (values_.will_place(node) && std::ranges::any_of(groups_, is_member)))
    return;

  const Type& type = values_.graph().type(value);
  const DType compute = compute_type(type.dtype);
  const auto holder = find(type.shape, compute);
  std::optional<Order> wish;
  if (holder != groups_.end() && is_member(*holder)) {
    wish = holder->program.order();
  } else if (!values_.literal(value)) {
    wish = order_of(values_.view(value));
  }
  const View target = values_.view(node.operands[0], wish);
  const auto group = open(node, {value}, type.shape, compute, target.buffer);
  group->program.output(target, load(*group, value), into(merge));
}

void Fuser::flush(ValueId id) {
  const auto group = std::ranges::find_if(groups_, [&](const Group& one) {
    return one.members.contains(id) || one.reductions.contains(id);
  });
  if (group != groups_.end()) flush(group);
}

void Fuser::flush_all() {
  while (!groups_.empty()) flush(groups_.begin());
}

void Fuser::flush(Place group) {
  Group closed = std::move(*group);
  groups_.erase(group);
  const Order order = closed.program.order();
  for (const auto& [id, member] : closed.members) {
    if (member.readers_left == 0) continue;
    const Destination out =
        values_.destination(id, values_.preferred(id).value_or(order), {any_strides}, true);
    closed.program.output(out.view, member.value, Sink::assign);
  }
  for (const auto& [id, view] : closed.reductions) values_.set(id, view);
  values_.append(closed.program.call(closed.source));
}

}  // namespace koila
