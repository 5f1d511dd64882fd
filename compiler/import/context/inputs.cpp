#include "compiler/import/context/inputs.h"

#include <algorithm>
#include <cctype>

#include "compiler/import/context/baked_batch.h"
#include "compiler/import/context/intent.h"
#include "compiler/ir/operator.h"
#include "runtime/plan/parts.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::int64_t kDefaultBatch = 32;
constexpr std::int64_t kDefaultImageSide = 224;
constexpr std::int64_t kDefaultSize = 128;
constexpr std::size_t kMaxSymbols = 1024;
constexpr const char* kBatch = "batch";

struct Input {
  std::string name;
  Type type;
  std::optional<int> batch_axis;
  std::optional<std::int64_t> traced_batch;
};

/// A free dimension of the file.
struct Unknown {
  std::string spelling;
  std::string name;
  Size value;  // its own symbol, until operators say that it is something else
  std::int64_t fallback = 0;
  std::optional<std::int64_t> given;
  std::optional<std::int64_t> least;
  std::optional<std::int64_t> most;
};

struct Interface {
  std::vector<Input> inputs;
  std::vector<Unknown> unknowns;
  std::optional<std::int64_t> exported_batch;  // the constant that kBatch stands for
  std::vector<std::string> notes;
};

std::string identifier(std::string text) {
  for (char& c : text) c = std::isalnum(static_cast<unsigned char>(c)) != 0 ? c : '_';
  const bool usable = !text.empty() && std::isdigit(static_cast<unsigned char>(text[0])) == 0;
  return usable && text != "min" && text != "max" ? text : "_" + text;
}

bool is_batch_name(std::string name) {
  for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return name.find("batch") != std::string::npos || name == "n" || name == "b" || name == "bs";
}

template <class Items, class Name>
std::string listed(const Items& items, const Name& name) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + item.*name;
  return text.empty() ? "none" : text;
}

std::optional<int> batch_axis_of(const DeclaredInput& input, const ImportOptions& options) {
  const std::vector<DeclaredDim>& dims = *input.dims;
  if (const auto given = options.batch_axes.find(input.name); given != options.batch_axes.end()) {
    if (given->second && (*given->second < 0 || *given->second >= std::ssize(dims))) {
      fail("--batch-axis: the input '", input.name, "' has no axis ", *given->second);
    }
    return given->second;
  }
  const auto named = std::ranges::find_if(dims, is_batch_name, &DeclaredDim::name);
  if (named != dims.end()) return named - dims.begin();
  return dims.empty() ? std::nullopt : std::optional(0);
}

/// Where the file says nothing, the batch is free, and so is the length of a row of tokens.
void declare_like_example(DeclaredInput& input, const ImportOptions& options) {
  const auto example = options.example.find(input.name);
  if (example == options.example.end() && !input.traced) {
    fail("the file does not give the shape of the input '", input.name,
         "': pass a batch that has it with --example");
  }
  const Type type = example == options.example.end() ? *input.traced : example->second;
  input.dtype = type.dtype;
  input.dims.emplace(type.shape.size());
  const std::optional<int> batch_axis = batch_axis_of(input, options);
  for (int axis = 0; axis < std::ssize(type.shape); ++axis) {
    const bool is_free = axis == batch_axis ||
                         (type.shape.size() == 2 && !is_floating(type.dtype)) ||
                         options.dims.contains(identifier(concat(input.name, "_", axis)));
    DeclaredDim& dim = (*input.dims)[axis];
    (is_free ? dim.hint : dim.size) = type.shape[axis].constant();
  }
}

Unknown& unknown_for(Interface& interface, const std::string& spelling) {
  std::vector<Unknown>& unknowns = interface.unknowns;
  const auto found = std::ranges::find(unknowns, spelling, &Unknown::spelling);
  if (found != unknowns.end()) return *found;
  if (unknowns.size() == kMaxSymbols)
    fail("the inputs have more than ", kMaxSymbols, " free sizes");
  std::string name = identifier(spelling);
  while (std::ranges::count(unknowns, name, &Unknown::name) > 0) name += '_';
  return unknowns.emplace_back(spelling, name, Symbol(name));
}

void add_input(Interface& interface, const DeclaredInput& declared, const ImportOptions& options) {
  const std::vector<DeclaredDim>& dims = *declared.dims;
  const auto example = options.example.find(declared.name);
  const Type* shown = example == options.example.end() ? nullptr : &example->second;
  Input input{declared.name, {declared.dtype, {}}, batch_axis_of(declared, options)};
  bool suits =
      shown == nullptr || (shown->dtype == declared.dtype && shown->shape.size() == dims.size());
  for (int axis = 0; axis < std::ssize(dims); ++axis) {
    const DeclaredDim& dim = dims[axis];
    if (dim.size) {
      input.type.shape.emplace_back(*dim.size);
      suits = suits && (shown == nullptr || shown->shape[axis] == *dim.size);
      continue;
    }
    Unknown& unknown =
        unknown_for(interface, dim.name.empty() ? concat(declared.name, "_", axis) : dim.name);
    input.type.shape.push_back(unknown.value);
    if (unknown.fallback == 0) {
      const std::int64_t other = dims.size() == 4 ? kDefaultImageSide : kDefaultSize;
      const std::int64_t usual =
          axis == input.batch_axis ? kDefaultBatch : dim.hint.value_or(other);
      unknown.fallback = std::max(std::min(usual, dim.most.value_or(usual)), dim.least.value_or(1));
      unknown.least = dim.least;
      unknown.most = dim.most;
    }
    if (shown == nullptr || !suits) continue;
    if (unknown.given && *unknown.given != shown->shape[axis]) {
      fail("the example's '", declared.name, "' has ", shown->shape[axis], " for the size ",
           unknown.spelling, ", where another of its tensors has ", *unknown.given);
    }
    unknown.given = shown->shape[axis].constant();
  }
  if (!suits)
    fail("the input '", input.name, "' is ", input.type, ", and the example's is ", *shown);
  if (declared.traced && input.batch_axis && declared.traced->shape.size() == dims.size())
    input.traced_batch = declared.traced->shape[*input.batch_axis].constant();
  interface.inputs.push_back(std::move(input));
}

void replace_size(Interface& interface, Symbol symbol, const Size& value) {
  for (Unknown& unknown : interface.unknowns)
    unknown.value = unknown.value.substitute(symbol, value);
  for (Input& input : interface.inputs) {
    for (Size& size : input.type.shape) size = size.substitute(symbol, value);
  }
}

/// Lets a size be 0, if the file does and if it is not the batch. Its name says so from then on.
bool allow_empty(Interface& interface, Unknown& unknown) {
  const Symbol symbol(unknown.name);
  const Input& first = interface.inputs.front();
  if (unknown.least != 0 || symbol.may_be_empty() || is_batch_name(unknown.name) ||
      (first.batch_axis && first.type.shape[*first.batch_axis] == symbol)) {
    return false;
  }
  unknown.name += '?';
  replace_size(interface, symbol, Symbol(unknown.name));
  return true;
}

Interface interface_of(const std::vector<DeclaredInput>& inputs, const ImportOptions& options) {
  Interface interface;
  for (const DeclaredInput& input : inputs) add_input(interface, input, options);
  for (const auto& [name, size] : options.dims) {
    if (is_data_size(name)) continue;
    auto found = std::ranges::find(interface.unknowns, name, &Unknown::spelling);
    if (found == interface.unknowns.end()) {
      found = std::ranges::find(interface.unknowns, name.substr(0, name.find('?')), &Unknown::name);
    }
    if (found == interface.unknowns.end()) {
      fail("--dim: the model has no size called '", name,
           "'; its free sizes are: ", listed(interface.unknowns, &Unknown::name));
    }
    found->given = size;
  }
  for (Unknown& unknown : interface.unknowns) {
    if (unknown.given == 0 && allow_empty(interface, unknown)) continue;
    if (unknown.given.value_or(1) < 1) fail("the size ", unknown.spelling, " must be at least 1");
  }
  return interface;
}

bool is_live(const Unknown& unknown) { return unknown.value == Size(Symbol(unknown.name)); }

std::map<std::string, std::int64_t> hints_for(const Interface& interface) {
  std::map<std::string, std::int64_t> hints;
  for (const Unknown& unknown : interface.unknowns) {
    if (is_live(unknown)) hints[unknown.name] = unknown.given.value_or(unknown.fallback);
  }
  return hints;
}

void substitute(Interface& interface, Symbol symbol, Size value, const std::string& source) {
  const auto find = [&](Symbol wanted) {
    return std::ranges::find(interface.unknowns, wanted.name(), &Unknown::name);
  };
  const auto is_foreign = [&](Symbol each) { return find(each) == interface.unknowns.end(); };
  if (is_foreign(symbol) || std::ranges::any_of(value.symbols(), is_foreign)) {
    fail("the node ", source, " needs a size that depends on the data to equal another");
  }
  if (const std::optional<Symbol> other = value.symbol()) {
    if (find(symbol) < find(*other)) {  // the name that comes first stays
      value = symbol;
      symbol = *other;
    }
    Unknown& kept = *find(*value.symbol());
    if (!kept.given) kept.given = find(symbol)->given;
  }
  if (value.constant().value_or(1) < (symbol.may_be_empty() ? 0 : 1))
    fail("the node ", source, " needs ", symbol.name(), " to be ", value);
  replace_size(interface, symbol, value);
}

/// What the user gave for a size that turned out not to be free must agree with what it is.
void check_given(const Interface& interface, Builder& builder) {
  for (const Unknown& unknown : interface.unknowns) {
    builder.set_source("the range that the model was exported for");
    if ((unknown.least && !builder.assume_at_most(*unknown.least, unknown.value)) ||
        (unknown.most && !builder.assume_at_most(unknown.value, *unknown.most))) {
      fail("the size ", unknown.spelling, " is ", builder.hint(unknown.value), ", outside ",
           builder.source(), ", which is from ", unknown.least.value_or(1),
           unknown.most ? concat(" to ", *unknown.most) : " up",
           ". Export it with a Dim whose min and max allow that size");
    }
    if (unknown.given && builder.hint(unknown.value) != *unknown.given) {
      fail("the size ", unknown.spelling, " is given as ", *unknown.given,
           ", but the model needs it to be ", unknown.value,
           unknown.value.constant() ? "" : concat(", which is ", builder.hint(unknown.value)));
    }
  }
}

/// Inputs that are flattened before they meet only show that two products are equal. The sizes in
/// such an equation are taken to be equal axis by axis, which lets the batch be followed through
/// it.
bool merge_twins(Interface& interface, Builder& builder, const Size& left, const Size& right) {
  const std::set<Symbol> symbols = (left - right).symbols();
  std::map<std::pair<std::size_t, std::int64_t>, Symbol> by_axis_and_hint;
  for (const Input& input : interface.inputs) {
    for (std::size_t axis = 0; axis < input.type.shape.size(); ++axis) {
      const std::optional<Symbol> symbol = input.type.shape[axis].symbol();
      if (!symbol || !symbols.contains(*symbol)) continue;
      const Symbol first =
          by_axis_and_hint.try_emplace({axis, builder.hint(*symbol)}, *symbol).first->second;
      if (first == *symbol) continue;
      substitute(interface, *symbol, first, builder.source());
      return true;
    }
  }
  return false;
}

/// An input that the model joins to another tensor may be a cache, which starts out empty. One that
/// it only pads is none.
bool allow_empty_caches(Interface& interface, ImportContext& context) {
  const auto is_input = [&](ValueId id) {
    for (const Node* node = context.producer(id); node != nullptr; node = context.producer(id)) {
      if (!node->op->view && !node->op->is(Builtin::cast)) return false;
      id = node->operands[0];
    }
    return context.leaf_of(context[id])->role == Role::input;
  };
  const auto is_literal = [&](ValueId id) {
    const Node* node = context.producer(id);
    return node != nullptr && node->op->is(Builtin::full);
  };
  bool changed = false;
  for (const Node& node : context.graph().nodes) {
    if (!node.op->is(Builtin::cat) || std::ranges::any_of(node.operands, is_literal)) continue;
    for (const ValueId part : node.operands) {
      const Size length = context[part].size(Signature(context.graph(), node).dim());
      const auto unknown = std::ranges::find_if(interface.unknowns, [&](const Unknown& each) {
        return each.value == length && is_live(each);
      });
      if (unknown != interface.unknowns.end() && is_input(part))
        changed |= allow_empty(interface, *unknown);
    }
  }
  return changed;
}

/// A trace that does not work at the usual batch size may still work at its own.
bool prefer_traced_batch(Interface& interface) {
  bool changed = false;
  for (const Input& input : interface.inputs) {
    if (input.traced_batch.value_or(0) < 1 || !input.batch_axis) continue;
    const std::optional<Symbol> batch = input.type.shape[*input.batch_axis].symbol();
    if (!batch) continue;
    Unknown& unknown = *std::ranges::find(interface.unknowns, batch->name(), &Unknown::name);
    if (unknown.given) continue;
    unknown.given = input.traced_batch;
    changed = true;
  }
  return changed;
}

/// Holds a trace to the batch size that it was made with, if that may be one of its constants.
bool hold_traced_batch(Interface& interface, ImportContext& context) {
  for (const Input& input : interface.inputs) {
    if (!input.traced_batch || !input.batch_axis) continue;
    const std::int64_t traced = *input.traced_batch;
    const std::optional<Symbol> batch = input.type.shape[*input.batch_axis].symbol();
    const auto reason = batch ? find_traced_batch(context, *batch, traced) : std::nullopt;
    if (!reason) continue;
    const std::string stays = concat(
        "the trace is only for its batch of ", traced, ", since ", *reason,
        ". Write x.size(0) for len(x), or if the number is another, trace with another batch size");
    const auto unknown = std::ranges::find(interface.unknowns, batch->name(), &Unknown::name);
    if (unknown->given.value_or(traced) != traced) fail(stays);
    interface.notes.push_back(stays);
    substitute(interface, *batch, traced, "forward");
    return true;
  }
  return false;
}

void note_sizes(const Interface& interface, Builder& builder) {
  std::string defaults;
  std::string merged;
  for (const Unknown& unknown : interface.unknowns) {
    if (!is_live(unknown)) {
      merged += concat(merged.empty() ? "" : ", ", unknown.name, " = ", unknown.value);
    } else if (!unknown.given) {
      defaults += concat(defaults.empty() ? "" : ", ", unknown.name, " = ", unknown.fallback);
    }
  }
  if (!merged.empty()) builder.note("the model's operators tie these sizes: " + merged);
  if (!defaults.empty()) {
    builder.note("the plan is tuned for " + defaults + "; --dim or --example gives other sizes");
  }
}

Graph settle(Interface interface, const ImportOptions& options, const Translate& translate) {
  SizeFindings findings;
  // Each round removes a symbol, lets one be 0, or finds something out about one.
  for (std::size_t round = 0;; ++round) {
    if (round > 4 * kMaxSymbols) fail("the model's sizes depend on each other in too many ways");
    Graph graph;
    graph.hints = hints_for(interface);
    // They are in terms of the inputs' symbols, so they last only while those do.
    ImportContext context(graph, options, std::exchange(findings, {}));
    check_given(interface, context);
    std::vector<Expr> inputs;
    for (const Input& input : interface.inputs) {
      inputs.push_back(context.leaf(Role::input, input.name, input.type));
      graph.leaves.back().batch_axis = input.batch_axis;
    }
    if (interface.exported_batch) context.free_batch(Symbol(kBatch), *interface.exported_batch);
    try {
      translate(context, inputs);
    } catch (const ReadAgain&) {
      findings.changing = context.control().findings().changing;
      continue;
    } catch (const SymbolIsFixed& fixed) {
      if (has_data_size(Size(fixed.symbol) - fixed.value)) {
        findings = context.control().findings();
        findings.equate(fixed.symbol, fixed.value, context.source());
        continue;
      }
      if (interface.exported_batch && fixed.symbol == Symbol(kBatch)) {
        fail("the node ", context.source(), " needs a batch of ", fixed.value);
      }
      const bool is_quotient = fixed.value.text().find("//") != std::string::npos;
      if (!is_quotient || !merge_twins(interface, context, fixed.symbol, fixed.value)) {
        substitute(interface, fixed.symbol, fixed.value, context.source());
      }
      continue;
    } catch (const Error&) {
      if (!prefer_traced_batch(interface)) throw;
      continue;
    }
    const auto merges = [&](const Guard& guard) {
      return guard.equal && merge_twins(interface, context, guard.left, guard.right);
    };
    if (std::ranges::any_of(graph.guards, merges)) continue;
    if (hold_traced_batch(interface, context) || allow_empty_caches(interface, context)) continue;
    if (const auto exported = interface.exported_batch) {
      if (const auto reason = find_baked_batch(context, Symbol(kBatch), *exported)) fail(*reason);
    }
    for (const std::string& note : interface.notes) context.note(note);
    note_sizes(interface, context);
    context.finish();
    return graph;
  }
}

/// The size that the inputs' batch axes were exported with, unless one of them is free.
std::optional<std::int64_t> exported_batch(const std::vector<DeclaredInput>& inputs,
                                           const ImportOptions& options) {
  std::optional<std::int64_t> size;
  for (const DeclaredInput& input : inputs) {
    const std::optional<int> axis = batch_axis_of(input, options);
    if (std::ranges::count(*input.dims, kBatch, &DeclaredDim::name) > 0) return {};
    if (axis && (*input.dims)[*axis].size.value_or(0) == 0) return {};
    if (axis && !size) size = (*input.dims)[*axis].size;
  }
  return size;
}

Graph settle_freed(std::vector<DeclaredInput> inputs, std::int64_t exported,
                   const ImportOptions& options, const Translate& translate) {
  for (DeclaredInput& input : inputs) {
    const std::optional<int> axis = batch_axis_of(input, options);
    if (axis && (*input.dims)[*axis].size == exported) (*input.dims)[*axis] = {{}, kBatch};
  }
  Interface interface = interface_of(inputs, options);
  interface.exported_batch = exported;
  if (exported > 1) unknown_for(interface, kBatch).fallback = exported;
  Graph graph = settle(std::move(interface), options, translate);
  graph.notes.push_back(
      concat("the file fixes the batch at ", exported, "; freed it, since its samples do not mix"));
  return graph;
}

/// Tries the batch as a symbol first, where that is allowed, and else keeps the file's.
Graph settle_fixed(const std::vector<DeclaredInput>& inputs, std::int64_t exported,
                   ImportOptions options, const Translate& translate, FixedBatch fixed_batch) {
  std::string reason = "the program was exported for that size alone";
  try {
    if (fixed_batch != FixedBatch::kept) return settle_freed(inputs, exported, options, translate);
  } catch (const IntentError&) {
    throw;
  } catch (const Error& error) {
    reason = error.what();
  }
  const std::string stays =
      concat("the file fixes the batch at ", exported, ", and it cannot be freed: ", reason,
             ". For other sizes, export it with a dynamic batch axis");
  const auto asked = options.dims.extract(kBatch);
  bool differs = asked && asked.mapped() != exported;
  for (const DeclaredInput& input : inputs) {
    const std::optional<int> axis = batch_axis_of(input, options);
    const auto shown = options.example.find(input.name);
    if (!axis || shown == options.example.end() || shown->second.shape.size() != input.dims->size())
      continue;
    differs = differs || shown->second.shape[*axis] != *(*input.dims)[*axis].size;
  }
  if (differs) fail(stays);
  Graph graph = settle(interface_of(inputs, options), options, translate);
  graph.notes.push_back(stays);
  return graph;
}

}  // namespace

Graph build_graph(std::vector<DeclaredInput> inputs, const ImportOptions& options,
                  const Translate& translate, FixedBatch fixed_batch) {
  for (const auto& [name, axis] : options.batch_axes) {
    if (std::ranges::count(inputs, name, &DeclaredInput::name) == 0) {
      fail("--batch-axis: the model has no input called '", name,
           "'; its inputs are: ", listed(inputs, &DeclaredInput::name));
    }
  }
  for (DeclaredInput& input : inputs) {
    if (std::ranges::count(inputs, input.name, &DeclaredInput::name) > 1) {
      fail("two inputs are called '", input.name, "'");
    }
    if (!input.dims) declare_like_example(input, options);
  }
  if (const auto exported = exported_batch(inputs, options))
    return settle_fixed(inputs, *exported, options, translate, fixed_batch);
  return settle(interface_of(inputs, options), options, translate);
}

}  // namespace koila
