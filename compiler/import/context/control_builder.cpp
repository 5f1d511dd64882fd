#include "compiler/import/context/control_builder.h"

#include <algorithm>

#include "compiler/import/compose/shapes.h"
#include "compiler/import/context/intent.h"
#include "runtime/plan/parts.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Each is a program to plan, and each finding reads the model again.
constexpr std::size_t kMaxDataSizes = 512;
constexpr std::size_t kMaxBlocks = 512;

/// Counted from 1. It is 0 for a symbol of the model's inputs.
std::size_t ordinal_of(Symbol symbol) {
  return is_data_size(symbol.name()) ? std::stoul(symbol.name().substr(kDataSizePrefix.size())) : 0;
}

}  // namespace

void SizeFindings::equate(Symbol symbol, const Size& value, const std::string& source) {
  const Size difference = Size(symbol) - value;
  const Symbol latest = std::ranges::max(difference.symbols(), {}, ordinal_of);
  const Size base = difference.substitute(latest, 0);
  const Size slope = difference.substitute(latest, 1) - base;
  if (values.contains(latest) || slope == 0 || difference != base + slope * latest) {
    fail("the node ", source, " needs ", symbol.name(), " to equal ", value,
         ", which depends on the data");
  }
  // Later sizes may be numbered differently next time.
  std::erase_if(values,
                [&](const auto& one) { return ordinal_of(one.first) > ordinal_of(latest); });
  values[latest] = floor_div(-base, slope);
}

Symbol ControlBuilder::new_size(std::int64_t hint) {
  if (sizes_.size() == kMaxDataSizes) fail("over ", kMaxDataSizes, " sizes depend on the data");
  const Symbol symbol(concat(kDataSizePrefix, sizes_.size() + 1));
  sizes_[symbol] = builder_->source();
  if (const auto given = dims_->find(symbol.name()); given != dims_->end()) hint = given->second;
  if (const auto found = findings_.values.find(symbol); found != findings_.values.end())
    hint = builder_->hint(found->second);
  builder_->graph().hints[symbol.name()] = std::max<std::int64_t>(hint, 1);
  return symbol;
}

bool ControlBuilder::is_newer(const Size& size, std::size_t count) {
  return std::ranges::any_of(size.symbols(), [&](Symbol one) { return ordinal_of(one) > count; });
}

Size ControlBuilder::settled(Symbol symbol) {
  const auto found = findings_.values.find(symbol);
  if (found == findings_.values.end()) return symbol;
  check_equal(symbol, found->second);
  return found->second;
}

Size ControlBuilder::read(Expr count, std::int64_t hint) {
  const Symbol symbol = new_size(hint);
  blocks_.back().reads.push_back({output_for(symbol), count.id});
  return settled(symbol);
}

std::optional<Size> ControlBuilder::read_before(const std::function<bool(ValueId)>& alike) {
  for (const auto& [name, value] : blocks_.back().reads) {
    if (alike(value)) return settled(symbol_set_by(name).value());
  }
  return std::nullopt;
}

void ControlBuilder::check_equal(const Size& a, const Size& b) {
  builder_->graph().guards.push_back({a, b, true, builder_->source()});
}

std::size_t ControlBuilder::end_block() {
  if (blocks_.size() == kMaxBlocks) fail("the model branches on its data too often");
  Graph& graph = builder_->graph();
  blocks_.back().guards = std::exchange(graph.guards, {});
  blocks_.back().next = blocks_.size();
  blocks_.push_back({.first = static_cast<ValueId>(graph.types.size())});
  return blocks_.size() - 2;
}

std::size_t ControlBuilder::end_block(Expr condition) {
  if (product(condition.shape()) != 1) fail("a condition cannot be ", condition.type());
  const Expr number = cast(cast(reshape(condition, {}), DType::boolean), DType::i64);
  blocks_.back().assignments.push_back({std::string(kCondition), number.id});
  return end_block();
}

Expr ControlBuilder::variable(const Type& type) {
  const std::string name = concat("variable ", variables_.size(), " of ", builder_->source());
  const Expr leaf = builder_->leaf(Role::carried, name, type);
  variables_[leaf.id] = name;
  return leaf;
}

void ControlBuilder::assign(std::size_t block, Expr variable, Expr value) {
  blocks_[block].assignments.push_back({variables_.at(variable.id), value.id});
}

void ControlBuilder::assign(std::size_t block, Symbol symbol, const Size& value) {
  blocks_[block].assignments.push_back({output_for(symbol), value_of(*builder_, value).id});
}

std::string ControlBuilder::output_for(Symbol symbol) const {
  return concat(symbol.name(), " of ", sizes_.at(symbol));
}

void ControlBuilder::finish() {
  std::vector<std::string> names;
  for (const auto& [symbol, source] : sizes_) {
    if (!findings_.values.contains(symbol)) names.push_back(output_for(symbol));
  }
  for (const auto& [name, size] : *dims_) {
    if (is_data_size(name) && !sizes_.contains(Symbol(name)))
      fail("--dim: the model has no size called '", name, "'");
    const auto found = findings_.values.find(Symbol(name));
    if (found != findings_.values.end() && builder_->hint(found->second) != size)
      fail("--dim: Koila can run this model only where ", name, " is ", found->second);
  }
  if (!is_used()) return;
  if (!names.empty()) {
    builder_->note(concat("these sizes depend on the data, and --dim tunes for others: ",
                          some_of(names), ". Each is checked against the budget once it is known"));
  }
  builder_->graph().control = std::make_shared<const ControlFlow>(blocks_);
}

}  // namespace koila
