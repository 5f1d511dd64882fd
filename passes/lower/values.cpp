#include "passes/lower/values.h"

#include <algorithm>

#include "compiler/ops/effects.h"
#include "passes/lower/map_program.h"

namespace koila {
namespace {

std::ptrdiff_t real_rank(const Shape& shape) {
  return std::ssize(shape) - std::ranges::count(shape, Size(1));
}

}  // namespace

View Temporaries::add(const Type& type, const Order& order, std::string name, std::string reason) {
  const auto id = static_cast<BufferId>(first_id + buffers.size());
  buffers.push_back(
      {std::move(name), Role::temporary, type.dtype, {product(type.shape)}, {}, std::move(reason)});
  return {id, 0, type.shape, dense_strides(type.shape, order)};
}

Values::Values(const Graph& graph, Block& block, Temporaries& temporaries, Leaves leaves)
    : graph_(graph),
      block_(block),
      temporaries_(temporaries),
      leaves_(std::move(leaves)),
      producers_(producers_of(graph)),
      readers_(readers_of(graph)),
      leaf_numbers_(graph.types.size()),
      views_(graph.types.size()) {
  for (std::size_t i = 0; i < graph.leaves.size(); ++i)
    leaf_numbers_[index(graph.leaves[i].value)] = i;
}

const Node* Values::producer(ValueId id) const {
  const auto position = producers_[index(id)];
  return position ? &graph_.nodes[*position] : nullptr;
}

std::optional<Scalar> Values::literal(ValueId id) const {
  const Node* node = producer(id);
  while (node != nullptr && node->op->view) node = producer(node->operands[0]);
  if (node == nullptr || !node->op->is(Builtin::full)) return std::nullopt;
  return literal_of(*node);
}

View Values::view(ValueId id, const std::optional<Order>& wish) {
  if (!views_[index(id)]) make_ready(id);
  if (const auto& known = views_[index(id)]) return *known;
  const View found = locate(id, wish);
  set(id, found);
  return found;
}

View Values::locate(ValueId id, const std::optional<Order>& wish) {
  const Node* node = producer(id);
  if (node == nullptr) return leaves_(leaf_numbers_[index(id)], wish);
  const Type& type = graph_.type(id);
  const Signature signature(graph_, *node);
  if (const auto value = literal(id)) {
    View one = temporaries_.add({type.dtype, {}}, {}, label(*node));
    fill(one, *value, type.dtype, label(*node));
    one.shape = type.shape;
    one.strides.resize(type.shape.size());
    return one;
  }
  if (node->op->is(Builtin::empty)) {
    View room = temporaries_.add(type, wish.value_or(row_major(type.shape.size())), label(*node),
                                 signature.get<std::string>("reason"));
    temporaries_.buffers.back().spilled = signature.get<bool>("spilled");
    return room;
  }
  if (!node->op->view) fail(node->op->name, " at ", label(*node), " is read before it runs");

  const ValueId operand = node->operands[0];
  const std::size_t result = std::ranges::find(node->results, id) - node->results.begin();
  const bool same_order = node->op->is(Builtin::narrow);
  auto found = node->op->view(signature, view(operand, same_order ? wish : std::nullopt), result);
  if (!found)
    found = node->op->view(signature, dense(operand, row_major(signature.rank())), result);
  if (!found) fail(node->op->name, " at ", label(*node), " has no view of a row-major tensor");
  return *found;
}

View Values::dense(ValueId id, const Order& order) {
  View given = view(id);
  if (is_dense(given, order)) return given;
  View copied = temporary(id, order);
  const Node* node = producer(id);
  copy(copied, given, graph_.type(id).dtype, node != nullptr ? label(*node) : "");
  return copied;
}

View Values::temporary(ValueId id, const Order& order) {
  const Node* node = producer(id);
  return temporaries_.add(
      graph_.type(id), order,
      node != nullptr ? label(*node) : graph_.leaves[leaf_numbers_[index(id)]].name);
}

std::optional<Order> Values::preferred(ValueId id) const {
  const Shape& shape = graph_.type(id).shape;
  for (const std::size_t position : readers_[index(id)]) {
    const Node& reader = graph_.nodes[position];
    if (reader.op->is(Builtin::reshape) &&
        real_rank(graph_.type(reader.results[0]).shape) < real_rank(shape)) {
      return row_major(shape.size());
    }
    if (auto order =
            reader.op->is(Builtin::permute) ? preferred(reader.results[0]) : std::nullopt) {
      const std::vector<int> dims = Signature(graph_, reader).dims();
      for (int& dim : *order) dim = dims[dim];
      return order;
    }
  }
  return std::nullopt;
}

/// A store that the value's kernel could do. One that merges must be the value's only reader.
const Node* Values::store_of(ValueId id, bool adding) const {
  for (const std::size_t position : readers_[index(id)]) {
    const Node& reader = graph_.nodes[position];
    const auto merge = merge_of(reader);
    if (!merge || reader.operands[1] != id) continue;
    const DType from = graph_.type(id).dtype;
    const DType to = graph_.type(reader.operands[0]).dtype;
    if (merge == Sink::assign
            ? from == to
            : adding && reader_count(id) == 1 && merge == producer(id)->op->combiner &&
                  (to == from || to == accumulator_type(from))) {
      return &reader;
    }
  }
  return nullptr;
}

bool Values::will_place(const Node& store) const {
  return store_of(store.operands[1], false) == &store;
}

Destination Values::destination(ValueId id, const Order& order, Accepts accepts, bool overwrites) {
  if (const Node* store = store_of(id, accepts.adding)) {
    const View target = view(store->operands[0], order);
    if (is_dense(target, order) || (accepts.strides != nullptr && accepts.strides(target))) {
      done_.insert(store);
      set(id, target);
      return {target, merge_of(*store) != Sink::assign};
    }
  }
  const View own = temporary(id, order);
  if (overwrites) temporaries_.overwriters.insert(own.buffer);
  set(id, own);
  return {own};
}

void Values::copy(const View& to, const View& from, DType dtype, const std::string& source) {
  MapProgram program(to.shape, compute_type(dtype));
  program.output(to, program.input(from), Sink::assign);
  append(program.call(source));
}

void Values::fill(const View& to, const Scalar& value, DType dtype, const std::string& source) {
  MapProgram program(to.shape, compute_type(dtype));
  program.output(to, program.constant(value), Sink::assign);
  append(program.call(source));
}

void Values::append(std::optional<Call> call) {
  if (call) block_.emplace_back(std::move(*call));
}

}  // namespace koila
