#include "compiler/import/context/import_context.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/compose/opaque.h"
#include "compiler/import/context/intent.h"
#include "compiler/ir/operator.h"
#include "runtime/plan/parts.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

// The most elements of a value that is folded unasked, and of one that an operator must know.
constexpr std::int64_t kFewElements = 32;
constexpr std::int64_t kMaxElements = 1 << 16;
constexpr std::size_t kMaxNodes = 2'000'000;

bool is_small(const Type& type, std::int64_t limit) {
  std::int64_t count = 1;
  for (const Size& size : type.shape) {
    if (size.constant().value_or(limit + 1) > limit) return false;
    count *= std::max<std::int64_t>(*size.constant(), 1);
    if (count > limit) return false;
  }
  return true;
}

/// A weight that comes without its elements, since its owner may change them between calls.
bool is_borrowed(const Graph& graph, const Leaf& leaf) {
  return leaf.data.bytes.empty() && bytes_of(graph.type(leaf.value)) != 0;
}

/// A slice's bound with no guard on the size, if its sign is known.
std::optional<Size> clamped_bound(const Size& bound, const Size& size) {
  if (bound.constant() >= kEndless) return size;
  if (bound.constant().value_or(0) <= -kEndless) return 0;
  if (provably_at_most(0, bound)) return min(bound, size);
  return provably_at_most(bound, -1) ? std::optional(max(bound + size, 0)) : std::nullopt;
}

}  // namespace

Expr ImportContext::weight(Role role, const std::string& name, const StoredTensor& tensor) {
  catch_up();
  std::string unique = name;
  while (unique.empty() || names_.contains(unique)) unique += concat("#", graph().leaves.size());
  return leaf(role, unique, tensor.type, tensor.data);
}

Expr ImportContext::constant(const std::string& name, const StoredTensor& tensor) {
  const bool empty = tensor.data.bytes.empty();
  if (!empty && !is_uniform(tensor)) return weight(Role::constant, name, tensor);
  return full(*this, tensor.type.shape, tensor.type.dtype, empty ? 0.0 : element_of(tensor, 0));
}

Expr ImportContext::vector_of(const Shape& sizes) {
  std::vector<Expr> parts;
  for (const Size& size : sizes) parts.push_back(full(*this, {1}, DType::i64, size));
  return parts.empty() ? full(*this, {0}, DType::i64, 0) : cat(parts, 0);
}

Leaf* ImportContext::leaf_of(Expr x) {
  catch_up();
  const auto found = leaves_.find(x.id);
  return found == leaves_.end() ? nullptr : &graph().leaves[found->second];
}

void ImportContext::freeze(Expr x) {
  Leaf* found = leaf_of(x);
  if (found != nullptr && is_weight(found->role)) found->role = Role::constant;
}

void ImportContext::catch_up() {
  const Graph& g = graph();
  if (g.nodes.size() > kMaxNodes) fail("the model has more than ", kMaxNodes, " operations");
  for (; leaves_seen_ < g.leaves.size(); ++leaves_seen_) {
    leaves_[g.leaves[leaves_seen_].value] = leaves_seen_;
    names_.insert(g.leaves[leaves_seen_].name);
  }
  for (; nodes_seen_ < g.nodes.size(); ++nodes_seen_)
    try_fold(g.nodes[nodes_seen_], kFewElements, false);
}

const Elements* ImportContext::stored(ValueId value, std::int64_t limit) {
  if (const auto found = known_.find(value); found != known_.end()) return &found->second;
  const auto place = leaves_.find(value);
  if (place == leaves_.end() || graph().leaves[place->second].role != Role::constant ||
      !is_small(graph().type(value), limit) ||
      is_borrowed(graph(), graph().leaves[place->second])) {
    return nullptr;
  }
  const StoredTensor tensor{graph().type(value), graph().leaves[place->second].data};
  Elements& elements = known_[value];
  for (std::int64_t i = 0; i < count_of(tensor); ++i) elements.push_back(element_of(tensor, i));
  return &elements;
}

bool ImportContext::try_fold(const Node& node, std::int64_t limit, bool assume) {
  for (const ValueId result : node.results) {
    if (!is_small(graph().type(result), limit)) return false;
  }
  std::vector<const Elements*> operands;
  for (const ValueId operand : node.operands) {
    operands.push_back(stored(operand, limit));
    if (operands.back() == nullptr) return false;
  }
  auto results = fold(*this, node, operands, assume);
  if (!results) return false;
  for (std::size_t i = 0; i < results->size(); ++i) {
    if (known_.try_emplace(node.results[i], std::move((*results)[i])).second && assume)
      assumed_.push_back(node.results[i]);
  }
  return true;
}

const Elements* ImportContext::known(Expr x) {
  catch_up();
  return stored(x.id, kFewElements);
}

const Elements& ImportContext::elements(Expr x) {
  if (const Elements* found = known(x)) return *found;
  std::set<std::size_t> needed;
  for (std::vector<ValueId> pending{x.id}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (known_.contains(value)) continue;
    if (const Leaf* found = leaf_of((*this)[value])) {
      if (!is_weight(found->role) || is_borrowed(graph(), *found)) {
        fail("it needs a size or a setting that depends on the values in '", found->name,
             "', which are not known until the model runs");
      }
      freeze((*this)[value]);
    } else if (needed.insert(position_of(value).value()).second) {
      const std::vector<ValueId>& operands = producer(value)->operands;
      pending.insert(pending.end(), operands.begin(), operands.end());
    }
  }
  for (const std::size_t position : needed) {
    const Node& node = graph().nodes[position];
    if (!try_fold(node, kMaxElements, true)) {
      // A tensor can only be worked out now if its sizes are known now.
      for (const Size& size : graph().type(node.results[0]).shape) {
        if (const auto symbol = size.symbol();
            symbol && !depends_on_data(size) && !has_data_size(size))
          fixed(*this, size);
      }
      fail("it needs a size or a setting that ", node.op->name, " at ", node.source,
           " computes, which cannot be done before the model runs");
    }
  }
  const Elements* found = stored(x.id, kMaxElements);
  if (found == nullptr) fail(x.type(), " cannot serve as a size or a setting");
  return *found;
}

Shape ImportContext::sizes(Expr x) {
  Shape shape;
  for (const Scalar& element : elements(cast(x, DType::i64)))
    shape.push_back(std::get<Size>(element));
  return shape;
}

Ints ImportContext::integers(Expr x) {
  Ints values;
  for (const Size& size : sizes(x)) values.push_back(fixed(*this, size));
  return values;
}

std::vector<double> ImportContext::numbers(Expr x) {
  std::vector<double> values;
  for (const Scalar& element : elements(x)) {
    const Size* size = std::get_if<Size>(&element);
    values.push_back(size != nullptr ? static_cast<double>(fixed(*this, *size))
                                     : std::get<1>(element));
  }
  return values;
}

Scalar ImportContext::scalar(Expr x) {
  if (product(x.shape()) != 1) fail("it needs one number, not ", x.type());
  return elements(x)[0];
}

Size ImportContext::size(Expr x) { return std::get<Size>(scalar(cast(x, DType::i64))); }

double ImportContext::number(Expr x) {
  scalar(x);
  return numbers(x)[0];
}

bool ImportContext::needs_data(Expr x) {
  if (known(x) != nullptr) return false;
  const auto is_from_data = [](const Scalar& element) {
    const Size* size = std::get_if<Size>(&element);
    return size != nullptr && has_data_size(*size);
  };
  std::unordered_set<ValueId> seen;
  for (std::vector<ValueId> pending{x.id}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (!seen.insert(value).second) continue;
    if (const auto found = known_.find(value); found != known_.end()) {
      // To work on from such a size could take a guess about it.
      if (std::ranges::any_of(found->second, is_from_data)) return true;
    } else if (const Leaf* leaf = leaf_of((*this)[value])) {
      if (!is_weight(leaf->role)) return true;
    } else if (std::ranges::any_of(graph().type(value).shape, has_data_size)) {
      return true;
    } else {
      std::ranges::copy(producer(value)->operands, std::back_inserter(pending));
    }
  }
  return false;
}

std::optional<std::int64_t> ImportContext::in_example(Expr x) {
  std::unordered_map<ValueId, Elements> values;
  std::set<std::size_t> needed;
  for (std::vector<ValueId> pending{x.id}; !pending.empty();) {
    const ValueId value = pending.back();
    pending.pop_back();
    if (!is_small(graph().type(value), kFewElements)) return std::nullopt;
    if (const Elements* found = known((*this)[value])) {
      for (Scalar& element : values[value] = *found) {
        if (const Size* size = std::get_if<Size>(&element)) element = Size(hint(*size));
      }
    } else if (const Leaf* leaf = leaf_of((*this)[value])) {
      const auto data = options().example_data.find(leaf->name);
      if (leaf->role != Role::input || data == options().example_data.end() ||
          bytes_of(graph().type(value)) != std::ssize(data->second.bytes)) {
        return std::nullopt;
      }
      const StoredTensor tensor{graph().type(value), data->second};
      Elements& elements = values[value] = {};
      for (std::int64_t i = 0; i < count_of(tensor); ++i) elements.push_back(element_of(tensor, i));
    } else if (needed.insert(position_of(value).value()).second) {
      std::ranges::copy(producer(value)->operands, std::back_inserter(pending));
    }
  }
  for (const std::size_t position : needed) {
    const Node& node = graph().nodes[position];
    std::vector<const Elements*> operands;
    operands.reserve(node.operands.size());
    for (const ValueId operand : node.operands) operands.push_back(&values.at(operand));
    auto results = fold(*this, node, operands, false);
    if (!results) return std::nullopt;
    for (std::size_t i = 0; i < results->size(); ++i) values[node.results[i]] = (*results)[i];
  }
  return hint(std::get<Size>(values.at(x.id).at(0)));
}

Size ImportContext::read_size(Expr x, std::int64_t hint) {
  if (!needs_data(x)) return size(x);
  const auto earlier = control_.read_before([&](ValueId id) { return same_recipe(id, x.id); });
  return earlier ? *earlier : control_.read(x, in_example(x).value_or(hint));
}

std::size_t ImportContext::end_block(std::optional<Expr> condition) {
  catch_up();
  for (const ValueId value : std::exchange(assumed_, {})) known_.erase(value);
  return condition ? control_.end_block(*condition) : control_.end_block();
}

void ImportContext::pools_batch() {
  if (free_batch_) free_batch_->allow(source());
}

Expr ImportContext::view(Expr x, const Shape& shape) {
  return reshape(x, infer_shape(*this, free_batch_ ? free_batch_->target(x, shape) : shape,
                                product(x.shape())));
}

Expr ImportContext::join(std::vector<Expr> parts, int dim) {
  if (free_batch_ && !parts.empty()) free_batch_->spread(parts);
  return cat(parts, dim);
}

bool ImportContext::same_recipe(ValueId a, ValueId b) {
  std::set<std::pair<ValueId, ValueId>> seen;
  for (std::vector<std::pair<ValueId, ValueId>> pending{{a, b}}; !pending.empty();) {
    const auto [one, other] = pending.back();
    pending.pop_back();
    if (one == other || !seen.emplace(one, other).second) continue;
    const Node* p = producer(one);
    const Node* q = producer(other);
    if (p == nullptr || q == nullptr || p->op != q->op || p->attributes != q->attributes ||
        p->operands.size() != q->operands.size() ||
        std::ranges::find(p->results, one) - p->results.begin() !=
            std::ranges::find(q->results, other) - q->results.begin()) {
      return false;
    }
    for (std::size_t i = 0; i < p->operands.size(); ++i)
      pending.emplace_back(p->operands[i], q->operands[i]);
  }
  return true;
}

Expr ImportContext::positions_of_true(Expr mask) {
  const Expr ones = cast(mask, DType::i64);
  const Expr total = reshape(sum(ones, {0}), {});
  const auto earlier = control_.read_before([&](ValueId id) { return same_recipe(id, total.id); });
  const Size count =
      earlier ? *earlier : control_.read(total, in_example(total).value_or(hint(mask.size(0))));
  // The false elements go to one more place, which is cut off.
  const Expr places = where(mask, cumsum(ones, 0) - 1.0, value_of(*this, count));
  const Expr packed =
      scatter_add(full(*this, {count + 1}, DType::i64, 0), 0, places, arange(*this, mask.size(0)));
  return narrow(packed, 0, 0, count);
}

Expr ImportContext::selected_by(Expr mask) {
  // Models index several tensors by one mask, and the results must have one size.
  auto selection = std::ranges::find_if(
      selections_, [&](const Selection& earlier) { return same_recipe(earlier.mask, mask.id); });
  if (selection == selections_.end()) selection = selections_.insert(selection, select_true(mask));
  return (*this)[selection->stand_in];
}

std::vector<Expr> ImportContext::nonzero(Expr x) {
  const Expr mask = flatten(cast(x, DType::boolean), 0, x.rank());
  Expr rest = options().counts_rows ? positions_of_true(mask) : selected_by(mask);
  std::vector<Expr> coordinates(std::max(x.rank(), 1));
  for (int dim = x.rank() - 1; dim > 0; --dim) {
    Expr size = value_of(*this, x.size(dim));
    if (depends_on_data(x.size(dim))) size = pointwise("maximum", {size, value_of(*this, 1)});
    coordinates[dim] = pointwise("remainder", {rest, size});
    rest = rest / size;
  }
  coordinates[0] = rest;
  return coordinates;
}

bool ImportContext::depends_on_data(const Size& size) const {
  const std::set<Symbol> symbols = size.symbols();
  return std::ranges::any_of(
      selections_, [&](const Selection& selection) { return symbols.contains(selection.count); });
}

Expr ImportContext::range_of(Expr x, int dim, const Size& start, const Size& end,
                             std::int64_t step) {
  const Size size = x.size(dim);
  if (step > 0 && step < kEndless && std::ranges::any_of(Shape{size, start, end}, has_data_size)) {
    const std::optional<Size> from = clamped_bound(start, size);
    const std::optional<Size> to = clamped_bound(end, size);
    if (from && to) {
      const Size span = max(*to - *from, 0);
      if (step == 1) return narrow(x, dim, *from, span);
      const Expr steps = arange(*this, ceil_div(span, step));
      return take(x, dim, value_of(*this, *from) + steps * value_of(*this, step));
    }
  }
  const bool whole = start == 0 && end.constant() >= kEndless;
  if (whole || step != 1 || !depends_on_data(size) || !start.constant() || !end.constant())
    return slice(x, dim, start, end, step);
  const auto bound = [&](const Size& at) {
    return value_of(*this, at.constant() < 0 ? size + at : at);
  };
  const Expr place = arange(*this, size);
  const Expr inside = pointwise("logical_and", {le(bound(start), place), lt(place, bound(end))});
  return take(x, dim, nonzero(inside)[0]);
}

BatchNormResult ImportContext::batch_norm(Expr x, BatchNorm layer, bool training) {
  pools_batch();
  const Statistics statistics =
      options().inference
          ? Statistics::frozen
          : options().batchnorm.value_or(training ? Statistics::batch : Statistics::frozen);
  std::vector<Named>& updates = graph().updates;
  std::vector<std::string> names;
  for (Expr* running : {&layer.running_mean, &layer.running_variance}) {
    Leaf* found = leaf_of(*running);
    const bool is_state = found != nullptr && is_weight(found->role);
    names.push_back(is_state ? found->name : "");
    if (!is_state) continue;
    found->role = Role::state;
    statistics_.insert(found->value);
    known_.erase(found->value);
    // A layer that runs twice in a step goes on from its first update.
    const auto earlier = std::ranges::find(updates, found->name, &Named::name);
    if (earlier != updates.end()) *running = (*this)[earlier->value];
  }
  const BatchNormResult result = koila::batch_norm(x, layer, statistics);
  for (std::size_t i = 0; i < names.size() && statistics != Statistics::frozen; ++i) {
    if (names[i].empty()) continue;
    std::erase_if(updates, [&](const Named& update) { return update.name == names[i]; });
    updates.push_back({names[i], (i == 0 ? result.running_mean : result.running_variance).id});
  }
  return result;
}

std::pair<Expr, Expr> ImportContext::dropout(Expr x, double ratio, bool training) {
  return koila::dropout(x, training && !options().inference ? ratio : 0);
}

void ImportContext::make_literals() {
  for (Node& node : graph().nodes) {
    if (node.results.size() != 1 || node.op->is(Builtin::full)) continue;
    const auto found = known_.find(node.results[0]);
    if (found == known_.end() || found->second.empty()) continue;
    const Scalar& first = found->second[0];
    if (!std::ranges::all_of(found->second,
                             [&](const Scalar& x) { return same_literal(x, first); })) {
      continue;
    }
    Graph scratch;
    Builder builder(scratch);
    full(builder, graph().type(node.results[0]).shape, graph().type(node.results[0]).dtype, first);
    node = {scratch.nodes[0].op, {}, node.results, scratch.nodes[0].attributes, node.source};
  }
}

void ImportContext::remove_unread() {
  Graph& g = graph();
  std::vector<bool> read(g.types.size());
  const auto is_read = [&](ValueId value) -> bool { return read[index(value)]; };
  for (const Named& output : g.outputs) read[index(output.value)] = true;
  for (const Named& update : g.updates) read[index(update.value)] = true;
  for (const Selection& selection : selections_)
    read[index(selection.mask)] = read[index(selection.total)] = true;
  for (const BasicBlock& block : control_.blocks()) {
    for (const auto* list : {&block.reads, &block.assignments}) {
      for (const Named& named : *list) read[index(named.value)] = true;
    }
  }
  for (auto node = g.nodes.rbegin(); node != g.nodes.rend(); ++node) {
    if (std::ranges::none_of(node->results, is_read)) continue;
    for (const ValueId operand : node->operands) read[index(operand)] = true;
  }
  std::erase_if(g.nodes,
                [&](const Node& node) { return std::ranges::none_of(node.results, is_read); });
  std::erase_if(g.leaves, [&](const Leaf& leaf) {
    return leaf.role != Role::input && !is_read(leaf.value) &&
           std::ranges::count(g.updates, leaf.name, &Named::name) == 0;
  });
}

void ImportContext::resolve_selections() {
  for (; !selections_.empty(); selections_.pop_back()) {
    remove_unread();
    resolve(graph(), selections_.back());
  }
}

void ImportContext::leave_out(const std::string& names, const std::string& reason, bool had_first) {
  const bool has_loss = std::ranges::any_of(graph().outputs, [&](const Named& output) {
    const Type& type = graph().type(output.value);
    return is_floating(type.dtype) && type.shape.size() <= 1 && product(type.shape) == 1;
  });
  // Beside a loss, a plan returns only the outputs that are asked for.
  const bool wanted =
      options().scored ? had_first : !options().names_outputs && (options().inference || !has_loss);
  if (wanted) {
    throw IntentError(
        concat("the outputs ", names, " cannot be made, since ", reason,
               options().scored ? "" : ". Name the ones that you need with --output"));
  }
  note(concat("left out the outputs ", names, ", since ", reason));
}

/// An output whose size depends on the data must not stand in the way of a loss beside it.
void ImportContext::resolve_or_leave_out() {
  Graph rest = graph();
  const std::vector<Selection> selections = selections_;
  std::string names;
  std::erase_if(rest.outputs, [&](const Named& output) {
    const bool varies = depends_on_data(product(rest.type(output.value).shape));
    if (varies) names += (names.empty() ? "" : ", ") + output.name;
    return varies;
  });
  if (names.empty()) return resolve_selections();
  std::string reason = "a loss cannot be appended to such an output";
  if (!options().scored) {
    try {
      resolve_selections();
      return note("the size of " + names + " depends on the data, and is budgeted at its most");
    } catch (const Error& error) {
      reason = error.what();
    }
  }
  if (rest.outputs.empty()) fail("the size of ", names, " depends on the data, and ", reason);
  const auto first = std::ranges::find_if(
      graph().outputs, [&](const Named& x) { return is_floating(graph().type(x.value).dtype); });
  const bool had_first =
      first != graph().outputs.end() && depends_on_data(product(graph().type(first->value).shape));
  graph() = std::move(rest);
  selections_ = selections;
  leave_out(names, "their size depends on the data, and " + reason, had_first);
  resolve_selections();
}

void ImportContext::finish() {
  catch_up();
  if (control_.is_used() && free_batch_) fail("its sizes or branches depend on the data");
  if (control_.is_used() && !selections_.empty())
    fail("the rows that masks select must be counted");
  if (free_batch_) free_batch_->prove(graph());
  make_literals();
  if (!selections_.empty()) resolve_or_leave_out();
  remove_unread();
  control_.finish();
  if (const std::string text = opaque_note(graph()); !text.empty()) note(text);
}

}  // namespace koila
