#include "compiler/import/compose/opaque.h"

#include <algorithm>
#include <set>

#include "compiler/ir/operator.h"
#include "compiler/ops/opaque.h"

namespace koila {
namespace {

constexpr std::int64_t kSmallBytes = 1 << 18;  // of the operands whose size is free, in a trial
constexpr std::int64_t kLargeBytes = 1 << 24;  // the same, in the trial at the plan's own sizes
constexpr std::int64_t kSpareBytes = 1 << 16;  // added to each estimate of scratch

struct Trial {
  std::vector<Shape> shapes;  // of the operands
  Bindings sizes;
  Probe found;
};

/// The sizes that are not constant, and that a result's may follow.
Shape free_sizes(const OpaqueCall& call) {
  Shape sizes;
  const auto add = [&](const Size& size) {
    if (!size.constant() && std::ranges::count(sizes, size) == 0) sizes.push_back(size);
  };
  for (const Expr x : operands_of(call)) std::ranges::for_each(x.shape(), add);
  for (const OpaqueValue& value : call.arguments) {
    if (const auto* size = std::get_if<Size>(&value)) add(*size);
    if (const auto* shape = std::get_if<Shape>(&value)) std::ranges::for_each(*shape, add);
  }
  return sizes;
}

/// In the order of their first use, so that the batch is usually the first.
std::vector<Symbol> symbols_in(const Shape& sizes) {
  std::vector<Symbol> symbols;
  for (const Size& size : sizes) {
    for (const Symbol symbol : size.symbols()) {
      if (std::ranges::count(symbols, symbol) == 0) symbols.push_back(symbol);
    }
  }
  return symbols;
}

std::vector<Size> bytes_of_each(const OpaqueCall& call, const std::vector<Shape>& shapes) {
  std::vector<Size> bytes;
  for (const Expr x : operands_of(call))
    bytes.push_back(bytes_of(Type{x.dtype(), shapes[bytes.size()]}));
  return bytes;
}

Size free_bytes(const OpaqueCall& call) {
  Size total;
  for (const Size& bytes : bytes_of_each(call, call.shapes)) {
    if (!bytes.constant()) total = total + bytes;
  }
  return total;
}

/// Trials change each symbol by itself, and a kernel need not survive operands that disagree.
void tie_splits(Builder& builder, const std::vector<Expr>& operands,
                const std::vector<Ints>& splits) {
  for (const Ints& split : splits) {
    std::optional<Size> extent;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (split.at(i) < 0) continue;
      const Size size = operands[i].size(static_cast<int>(split[i]));
      if (extent) builder.require_equal(size, *extent);
      extent = size;
    }
  }
}

/// 0 unless every operand that has the split has it at one constant size.
std::int64_t constant_extent(const std::vector<Shape>& shapes, const Ints& split) {
  std::set<std::int64_t> extents;
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    if (split.at(i) >= 0) extents.insert(shapes[i].at(split[i]).constant().value_or(0));
  }
  return extents.size() == 1 ? *extents.begin() : 0;
}

/// Halves the longest constant split until what the splits slice is small, since no budget covers
/// a probe. Returns the shapes before the last halving, if there was one.
std::optional<std::vector<Shape>> shrink(OpaqueCall& call, const std::vector<Ints>& splits,
                                         const Bindings& hints) {
  const auto extent = [&](const Ints& split) { return constant_extent(call.shapes, split); };
  std::optional<std::vector<Shape>> before;
  while (!splits.empty()) {
    const Ints longest = std::ranges::max(splits, {}, extent);
    const std::int64_t half = extent(longest) / 2;
    const std::vector<Size> bytes = bytes_of_each(call, call.shapes);
    Size sliced;
    for (std::size_t i = 0; i < bytes.size(); ++i)
      sliced = sliced + (longest[i] >= 0 ? bytes[i] : 0);
    if (half == 0 || sliced.evaluate(hints) <= kSmallBytes) break;
    before = call.shapes;
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      if (longest[i] >= 0) call.shapes[i][longest[i]] = half;
    }
  }
  return before;
}

/// The hints, of which the largest is halved until the operands are small.
Bindings small_sizes(const OpaqueCall& call, const std::vector<Symbol>& symbols, Bindings sizes) {
  const Size bytes = free_bytes(call);
  while (bytes.evaluate(sizes) > kSmallBytes) {
    const Symbol largest = std::ranges::max(symbols, {}, [&](Symbol s) { return sizes.find(s); });
    if (sizes.find(largest) < 4) break;
    sizes.set(largest, *sizes.find(largest) / 2);
  }
  return sizes;
}

std::optional<Trial> attempt(const OpaqueCall& call, const Bindings& sizes,
                             const Ints& wanted = {}) {
  try {
    return Trial{call.shapes, sizes, probe(call, sizes, wanted)};
  } catch (const Error&) {
    return {};
  }
}

/// Reads the model again with the symbol held to its hint.
[[noreturn]] void hold(Builder& builder, Symbol symbol) {
  throw SymbolIsFixed(symbol, builder.hint(symbol));
}

bool same_kinds(const std::vector<Type>& a, const std::vector<Type>& b) {
  return std::ranges::equal(a, b, [](const Type& p, const Type& q) {
    return p.dtype == q.dtype && p.shape.size() == q.shape.size();
  });
}

/// One at small sizes, then some in which one symbol differs from that, and one in which all do.
/// For a function that runs `whole`, that last one is at the hints if they are not too large: a
/// size such as min(batch, 512) is a line only until then.
std::vector<Trial> trials_of(Builder& builder, const OpaqueCall& call, bool whole) {
  const std::vector<Symbol> symbols = symbols_in(free_sizes(call));
  const Bindings hints = hints_of(builder.graph());
  const std::optional<Trial> small = attempt(call, small_sizes(call, symbols, hints));
  const Trial first = small ? *small : Trial{call.shapes, hints, probe(call, hints)};
  std::vector<Trial> trials{first};
  Bindings doubled = first.sizes;
  for (const Symbol symbol : symbols) {
    const std::int64_t base = std::max<std::int64_t>(*first.sizes.find(symbol), 1);
    const std::size_t before = trials.size();
    for (const std::int64_t value : std::set{base + 1, 2 * base, 3 * base}) {
      Bindings sizes = first.sizes;
      sizes.set(symbol, value);
      const std::optional<Trial> trial = attempt(call, sizes);
      if (!trial) continue;
      if (!same_kinds(trial->found.results, first.found.results)) hold(builder, symbol);
      trials.push_back(*trial);
    }
    if (trials.size() < before + 2) {
      // It may only work where this size equals another, as the batches of two inputs do.
      for (const Symbol other : symbols) {
        Bindings sizes = first.sizes;
        for (const Symbol each : {symbol, other}) sizes.set(each, 2 * base);
        if (other != symbol && builder.hint(other) == builder.hint(symbol) && attempt(call, sizes))
          throw SymbolIsFixed(other, symbol);
      }
      hold(builder, symbol);
    }
    doubled.set(symbol, 2 * base);
  }
  const std::int64_t bytes = free_bytes(call).evaluate(hints);
  const bool at_hints = whole && bytes > kSmallBytes && bytes <= kLargeBytes;
  const auto last =
      at_hints || symbols.size() > 1 ? attempt(call, at_hints ? hints : doubled) : std::nullopt;
  if (last && same_kinds(last->found.results, first.found.results)) trials.push_back(*last);
  return trials;
}

/// slope * size + offset, if that gives `seen` in every trial.
std::optional<Size> line_through(const std::vector<Trial>& trials, const Ints& seen,
                                 const Size& size) {
  const std::int64_t first = size.evaluate(trials[0].sizes);
  std::int64_t slope = 0;
  for (std::size_t i = 1; i < trials.size() && slope == 0; ++i) {
    if (const std::int64_t step = size.evaluate(trials[i].sizes) - first; step != 0)
      slope = (seen[i] - seen[0]) / step;
  }
  Size line = (size - first) * slope + seen[0];
  for (std::size_t i = 0; i < trials.size(); ++i) {
    if (line.evaluate(trials[i].sizes) != seen[i]) return {};
  }
  return line;
}

/// A formula for one size of one result. Where there is none, a symbol that it follows is held.
Size fit_size(Builder& builder, const OpaqueCall& call, const std::vector<Trial>& trials,
              std::size_t result, std::size_t dim) {
  Ints seen;
  for (const Trial& trial : trials)
    seen.push_back(*trial.found.results[result].shape[dim].constant());
  const Shape sizes = free_sizes(call);
  Shape candidates{0};
  candidates.insert(candidates.end(), sizes.begin(), sizes.end());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    for (std::size_t j = i; j < sizes.size(); ++j) candidates.push_back(sizes[i] * sizes[j]);
  }
  for (const Size& candidate : candidates) {
    if (const auto line = line_through(trials, seen, candidate)) return *line;
  }
  const std::vector<Symbol> symbols = symbols_in(sizes);
  Symbol followed = symbols.back();
  for (const Symbol symbol : symbols) {
    // The last trial may change every symbol.
    for (std::size_t i = 1; i + 1 < trials.size(); ++i) {
      if (seen[i] != seen[0] && trials[i].sizes.find(symbol) != trials[0].sizes.find(symbol))
        followed = symbol;
    }
  }
  hold(builder, followed);
}

/// Every dimension of a pointwise function, unless two operands have different sizes there.
/// Each ends with its dimension in the first result.
std::vector<Ints> pointwise_splits(Builder& builder, const std::vector<Expr>& operands) {
  Shape shape;
  for (const Expr x : operands) shape = broadcast_shapes(builder, shape, x.shape());
  std::vector<Ints> splits;
  for (int dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim] == 1) continue;
    Ints& split = splits.emplace_back();
    for (const Expr x : operands) {
      const std::int64_t own = dim + x.rank() - std::ssize(shape);
      split.push_back(own >= 0 && x.shape()[own] != 1 ? own : -1);
    }
    split.push_back(dim);
  }
  return splits;
}

struct AttributeOf {
  Attribute operator()(const auto& value) const { return value; }
  Attribute operator()(const Expr& /*operand*/) const { return NextOperand(); }
  Attribute operator()(const std::vector<Expr>& operands) const {
    return AttributeList{std::vector<Attribute>(operands.size(), NextOperand())};
  }
  Attribute operator()(const std::vector<double>& numbers) const {
    return AttributeList{std::vector<Attribute>(numbers.begin(), numbers.end())};
  }
};

/// The floating operands that LibTorch has a gradient for.
Ints differentiable(const OpaqueCall& call, const Bindings& sizes) {
  const std::vector<Expr> operands = operands_of(call);
  Ints wanted;
  for (std::int64_t i = 0; i < std::ssize(operands); ++i) {
    if (is_floating(operands[i].dtype())) wanted.push_back(i);
  }
  if (!attempt(call, sizes, wanted))
    std::erase_if(wanted, [&](std::int64_t i) { return !attempt(call, sizes, {i}); });
  return wanted;
}

/// Of the operands and the results.
std::int64_t bytes_in(const OpaqueCall& call, const Trial& trial) {
  Size total;
  for (const Size& bytes : bytes_of_each(call, trial.shapes)) total = total + bytes;
  for (const Type& result : trial.found.results) total = total + bytes_of(result);
  return total.evaluate(trial.sizes);
}

/// The slope and the base of a line in growing_bytes that lies a quarter above every trial's peak.
Shape fit_scratch(const OpaqueCall& call, const std::vector<Trial>& trials,
                  std::int64_t other_bytes) {
  const auto growing = [&](const Trial& trial) { return bytes_in(call, trial) - other_bytes; };
  const auto padded = [](const Trial& trial) { return trial.found.peak_bytes / 4 * 5; };
  const std::int64_t first = growing(trials[0]);
  std::optional<std::int64_t> slope;
  for (const Trial& trial : trials) {
    if (const std::int64_t step = growing(trial) - first; step > 0)
      slope = std::max(slope.value_or(0), (padded(trial) - padded(trials[0]) + step - 1) / step);
  }
  // With one size tried, the peak may be owed to what chunks shrink, or to what they do not.
  std::int64_t base = slope ? 0 : std::min(padded(trials[0]), 4 * other_bytes);
  if (!slope) slope = first == 0 ? 0 : (padded(trials[0]) + first - 1) / first;
  for (const Trial& trial : trials) base = std::max(base, padded(trial) - *slope * growing(trial));
  return {*slope, base + kSpareBytes};
}

void add_scratch(Graph& graph, OpaqueCall call, const std::vector<Trial>& forward,
                 const Ints& wanted) {
  Node& node = graph.nodes.back();
  Size others = -growing_bytes({graph, node});
  for (const auto* ids : {&node.operands, &node.results}) {
    for (const ValueId id : *ids) others = others + bytes_of(graph.type(id));
  }
  const std::int64_t other_bytes = others.evaluate(forward[0].sizes);
  std::vector<Trial> backward;
  for (const Trial& trial : forward) {
    call.shapes = trial.shapes;
    if (const auto again = attempt(call, trial.sizes, wanted)) backward.push_back(*again);
  }
  node.attributes["forward"] = fit_scratch(call, forward, other_bytes);
  node.attributes["backward"] =
      fit_scratch(call, backward.empty() ? forward : backward, other_bytes);
}

}  // namespace

OpaqueResults opaque(Builder& builder, OpaqueCall call, std::vector<Ints> splits) {
  const std::vector<Expr> operands = operands_of(call);
  for (const Expr x : operands) call.shapes.push_back(x.shape());
  if (call.pointwise) splits = pointwise_splits(builder, operands);
  tie_splits(builder, operands, splits);
  const auto larger = shrink(call, splits, hints_of(builder.graph()));
  std::vector<Trial> trials = trials_of(builder, call, splits.empty() && !call.pointwise);
  const Probe first = trials[0].found;
  if (first.results.empty()) fail("it returns no tensor");
  for (Ints& split : splits) {
    if (call.pointwise) split.resize(operands.size() + first.results.size(), split.back());
  }

  AttributeList arguments;
  for (const OpaqueValue& value : call.arguments)
    arguments.items.push_back(std::visit(AttributeOf(), value));
  AttributeList types;
  for (Type type : first.results) {
    for (std::size_t dim = 0; dim < type.shape.size(); ++dim)
      type.shape[dim] = fit_size(builder, call, trials, types.items.size(), dim);
    types.items.emplace_back(std::move(type));
  }
  AttributeList indices;
  for (const Ints& split : splits) indices.items.emplace_back(as_sizes(split));
  const Ints wanted = differentiable(call, trials[0].sizes);
  const auto backward = wanted.empty() ? std::nullopt : attempt(call, trials[0].sizes, wanted);
  Shape trains;
  Shape ignores;
  for (const std::int64_t i : wanted)
    (backward && std::ranges::count(backward->found.reached, i) == 0 ? ignores : trains)
        .emplace_back(i);

  OpaqueResults results{builder.nodes("koila::opaque", operands,
                                      {{"call", call.function},
                                       {"inputs", Size(std::ssize(operands))},
                                       {"arguments", arguments},
                                       {"results", types},
                                       {"splits", indices},
                                       {"trains", trains},
                                       {"ignores", ignores}}),
                        first.aliased};
  if (larger) {  // it tells the scratch that grows with a split from the rest
    call.shapes = *larger;
    trials.push_back({call.shapes, trials[0].sizes, probe(call, trials[0].sizes)});
  }
  add_scratch(builder.graph(), call, trials, wanted);
  return results;
}

std::vector<Expr> opaque(Builder& builder, const std::string& name,
                         const std::vector<OpaqueArgument>& arguments, std::vector<Ints> splits) {
  const std::optional<OpaqueCall> call = resolve_call(name, arguments);
  if (!call) fail("this LibTorch has no ", name, " that takes these arguments");
  return opaque(builder, *call, std::move(splits)).values;
}

std::string opaque_note(const Graph& graph) {
  std::set<std::string> names;
  for (const Node& node : graph.nodes) {
    if (!node.op->is(Builtin::opaque)) continue;
    const Signature s(graph, node);
    const auto& call = s.get<std::string>("call");
    names.insert(call.substr(0, call.find('.')) +
                 (s.list<Shape>("splits").empty() ? " (runs whole)" : ""));
  }
  std::string text;
  for (const std::string& name : names) {
    text += text.empty() ? "opaque operators, whose gradients are LibTorch's and whose memory is "
                           "an estimate: "
                         : ", ";
    text += name;
  }
  return text;
}

}  // namespace koila
