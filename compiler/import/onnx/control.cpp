// ONNX's control flow and sequences. What does not depend on the data is resolved while the file is
// read.

#include <algorithm>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/onnx/call.h"
#include "runtime/plan/parts.h"

namespace koila {
namespace {

using OnnxValues = std::vector<OnnxValue>;

/// What a plan is tuned for, where the data decide.
constexpr std::int64_t kUsualTurns = 16;

const OnnxGraph& body_of(OnnxCall& c, std::string_view name) {
  return *c.get<std::shared_ptr<const OnnxGraph>>(name);
}

/// Whether the plan must decide by this value as it runs. No gradient passes such a branch.
bool decides_late(OnnxCall& c, Expr x) {
  const bool is_late =
      c.context.needs_data(x) || std::ranges::any_of(c.context.sizes(x), has_data_size);
  if (!is_late) return false;
  if (c.context.options().inference) return true;
  fail("it depends on the data, which is supported only with --inference");
}

void require_alike(Expr a, Expr b) {
  if (a.dtype() != b.dtype() || a.rank() != b.rank())
    fail("whether one of its values is ", a.type(), " or ", b.type(), " depends on the data");
}

Results branch_on_data(OnnxCall& c, const OnnxGraph& yes, const OnnxGraph& no) {
  ImportContext& context = c.context;
  ControlBuilder& control = context.control();
  const std::size_t test = context.end_block(c.input());
  const OnnxValues if_yes = c.run(yes, {});
  const std::size_t after_yes = context.end_block();
  const OnnxValues if_no = c.run(no, {});
  const std::size_t after_no = context.end_block();
  control.skip_to(test, after_yes + 1);
  control.jump(after_yes, control.current());
  if (if_yes.size() != if_no.size()) fail("its branches differ in their number of outputs");

  std::vector<Expr> results;
  for (std::size_t i = 0; i < if_yes.size(); ++i) {
    const Expr a = tensor_in(if_yes[i]);
    const Expr b = tensor_in(if_no[i]);
    require_alike(a, b);
    Type type = a.type();
    for (int dim = 0; dim < a.rank(); ++dim) {
      if (a.size(dim) == b.size(dim)) continue;
      const Symbol size = control.new_size(context.hint(max(a.size(dim), b.size(dim))));
      control.assign(after_yes, size, a.size(dim));
      control.assign(after_no, size, b.size(dim));
      type.shape[dim] = control.settled(size);
    }
    results.push_back(control.variable(type));
    control.assign(after_yes, results.back(), a);
    control.assign(after_no, results.back(), b);
  }
  return results;
}

Results branch(OnnxCall& c) {
  const OnnxGraph& yes = body_of(c, "then_branch");
  const OnnxGraph& no = body_of(c, "else_branch");
  if (decides_late(c, c.input())) return branch_on_data(c, yes, no);
  return Results(c.run(c.context.number(c.input()) != 0 ? yes : no, {}));
}

/// Keeps a step's first `state.size()` results as the next state, and collects the others.
void advance(const OnnxValues& results, OnnxValues& state, std::vector<Sequence>& collected) {
  if (results.size() < state.size()) fail("its body has too few outputs");
  std::copy_n(results.begin(), state.size(), state.begin());
  collected.resize(results.size() - state.size());
  for (std::size_t i = 0; i < collected.size(); ++i) {
    collected[i].push_back(tensor_in(results[state.size() + i]));
  }
}

/// A value that one turn of a loop leaves to the next.
class LoopVariable {
 public:
  /// Call this in the loop's first block. `before` is the block that enters the loop.
  LoopVariable(ImportContext& context, std::size_t before, std::size_t number, Expr first)
      : control_(&context.control()), name_(concat(before, ' ', number, ' ')) {
    Type type = first.type();
    for (int dim = 0; dim < first.rank(); ++dim) {
      if (!control_->findings().changing.contains(concat(name_, dim))) continue;
      const Symbol size = control_->new_size(context.hint(first.size(dim)));
      sizes_.emplace(dim, size);
      type.shape[dim] = control_->settled(size);
    }
    value_ = control_->variable(type);
    set(before, first);
  }

  [[nodiscard]] Expr value() const { return value_; }

  /// False if the value has changed a size that was taken to stay. The next reading will know.
  bool set(std::size_t block, Expr next) const {
    require_alike(value_, next);
    bool suits = true;
    for (int dim = 0; dim < next.rank(); ++dim) {
      if (const auto size = sizes_.find(dim); size != sizes_.end()) {
        control_->assign(block, size->second, next.size(dim));
      } else if (next.size(dim) != value_.size(dim)) {
        control_->findings().changing.insert(concat(name_, dim));
        suits = false;
      }
    }
    control_->assign(block, value_, next);
    return suits;
  }

 private:
  ControlBuilder* control_;
  std::string name_;
  std::map<int, Symbol> sizes_;
  Expr value_;
};

/// The turns from `done` on. `state` starts with the condition.
Results loop_on_data(OnnxCall& c, const OnnxGraph& body, std::int64_t done, const OnnxValues& state,
                     const std::vector<Sequence>& collected) {
  ImportContext& context = c.context;
  ControlBuilder& control = context.control();
  std::vector<Expr> firsts{value_of(context, done)};
  for (const OnnxValue& value : state) firsts.push_back(tensor_in(value));
  std::vector<Expr> stacks;
  stacks.reserve(collected.size());
  for (const Sequence& steps : collected) stacks.push_back(stack(steps, 0));
  const std::size_t sizes_before = control.size_count();
  const std::size_t before = context.end_block();

  std::vector<LoopVariable> variables;
  OnnxValues arguments;
  arguments.reserve(firsts.size());
  for (const Expr first : firsts)
    arguments.emplace_back(
        variables.emplace_back(context, before, variables.size(), first).value());
  const Expr turn = variables[0].value();
  Expr goes_on = variables[1].value();
  if (c.has(0)) goes_on = pointwise("logical_and", {goes_on, lt(turn, c.input(0))});
  const std::size_t test = context.end_block(goes_on);

  const OnnxValues results = c.run(body, arguments);
  if (results.size() < state.size()) fail("its body has too few outputs");
  const std::size_t last = control.current();
  bool suits = variables[0].set(last, turn + 1.0);
  suits = variables[1].set(last, reshape(tensor_in(results[0]), firsts[1].shape())) && suits;
  for (std::size_t i = 1; i < state.size(); ++i)
    suits = variables[i + 1].set(last, tensor_in(results[i])) && suits;
  if (!suits) throw ReadAgain();

  const std::size_t scans = results.size() - state.size();
  std::optional<Symbol> turns;
  std::vector<Expr> scanned;
  for (std::size_t i = 0; i < scans; ++i) {
    const Expr step = unsqueeze(tensor_in(results[state.size() + i]), 0);
    if (ControlBuilder::is_newer(product(step.shape()), sizes_before) ||
        (done > 0 && part_of(stacks.at(i).shape(), 1, stacks[i].rank()) !=
                         part_of(step.shape(), 1, step.rank()))) {
      fail("its scan output ", i, " changes its shape from turn to turn");
    }
    if (!turns) {
      turns = control.new_size(kUsualTurns);
      control.assign(before, *turns, done);
      control.assign(last, *turns, Size(*turns) + 1);
    }
    Type type = step.type();
    type.shape[0] = *turns;
    const Expr so_far = scanned.emplace_back(control.variable(type));
    type.shape[0] = 0;
    control.assign(before, so_far, done > 0 ? stacks[i] : full(context, type.shape, type.dtype, 0));
    control.assign(last, so_far, cat({so_far, step}, 0));
  }
  context.end_block();
  control.jump(last, test);
  control.skip_to(test, control.current());

  OnnxValues outputs(arguments.begin() + 2, arguments.end());
  for (const Expr all : scanned) outputs.emplace_back(narrow(all, 0, 0, control.settled(*turns)));
  return Results(outputs);
}

Results loop(OnnxCall& c) {
  const OnnxGraph& body = body_of(c, "body");
  if (c.values.size() < 2) fail("it lacks inputs");
  OnnxValues state(c.values.begin() + 1, c.values.end());
  // ONNX then ignores the body's condition. onnxruntime heeds it, and onnxscript's `break` needs
  // that.
  if (!c.has(1)) state[0] = full(c.context, {}, DType::boolean, 1);
  std::vector<Sequence> collected;
  if (c.has(0) && decides_late(c, c.input(0))) return loop_on_data(c, body, 0, state, collected);
  const std::int64_t count = c.has(0) ? fixed(c.context, c.context.size(c.input(0))) : INT64_MAX;
  for (std::int64_t i = 0; i < count; ++i) {
    if (decides_late(c, tensor_in(state[0]))) return loop_on_data(c, body, i, state, collected);
    if (c.context.number(tensor_in(state[0])) == 0) break;
    step_count(c.context, i + 1);
    OnnxValues arguments = state;
    arguments.insert(arguments.begin(), value_of(c.context, i));
    advance(c.run(body, arguments), state, collected);
  }
  state.erase(state.begin());
  for (const Sequence& steps : collected) state.emplace_back(stack(steps, 0));
  return Results(state);
}

Results scan(OnnxCall& c) {
  const OnnxGraph& body = body_of(c, "body");
  const std::int64_t scanned = c.get<std::int64_t>("num_scan_inputs");
  if (c.opset < 9) fail("it is supported from opset 9 on");
  if (scanned < 1 || scanned > std::ssize(c.values)) fail("it cannot scan ", scanned, " inputs");
  const auto setting = [&](std::string_view name, std::size_t i) {
    const Ints all = c.integers(name, {});
    return i < all.size() ? all[i] : 0;
  };
  OnnxValues state(c.values.begin(), c.values.end() - scanned);
  std::vector<Sequence> inputs;
  for (std::int64_t i = 0; i < scanned; ++i) {
    const Expr x = c.input(state.size() + i);
    inputs.push_back(unstack(x, wrap_dim(setting("scan_input_axes", i), x.rank())));
    if (setting("scan_input_directions", i) != 0) std::ranges::reverse(inputs.back());
    if (inputs.back().size() != inputs[0].size()) fail("its inputs differ in length");
  }
  std::vector<Sequence> collected;
  for (std::size_t step = 0; step < inputs[0].size(); ++step) {
    OnnxValues arguments = state;
    for (const Sequence& input : inputs) arguments.emplace_back(input[step]);
    advance(c.run(body, arguments), state, collected);
  }
  for (std::size_t i = 0; i < collected.size(); ++i) {
    if (setting("scan_output_directions", i) != 0) std::ranges::reverse(collected[i]);
    state.emplace_back(
        stack(collected[i], wrap_dim(setting("scan_output_axes", i), collected[i][0].rank() + 1)));
  }
  return Results(state);
}

Results one(Sequence sequence) { return Results(OnnxValues{std::move(sequence)}); }

Results split_to_sequence(OnnxCall& c) {
  const Expr x = c.input();
  const int dim = c.axis(0, x.rank());
  const bool keep = c.flag("keepdims", true);
  if (!c.has(1)) return one(keep ? split_every(x, dim, 1) : unstack(x, dim));
  if (c.input(1).rank() == 0) return one(split_every(x, dim, c.context.size(c.input(1))));
  return one(split(x, dim, c.context.sizes(c.input(1))));
}

/// Input `i` as a position, which may be `past` places beyond the last.
std::int64_t position(OnnxCall& c, std::size_t i, std::int64_t past) {
  const std::int64_t length = std::ssize(c.sequence());
  const std::int64_t at =
      c.has(i) ? fixed(c.context, c.context.size(c.input(i))) : length - 1 + past;
  if (at < -length || at >= length + past) fail("a sequence of ", length, " has no position ", at);
  return at < 0 ? at + length : at;
}

void add_sequences(OnnxTable& t) {
  t["SplitToSequence"] = split_to_sequence;
  t["SequenceConstruct"] = [](OnnxCall& c) { return one(c.inputs()); };
  t["SequenceEmpty"] = [](OnnxCall& c) {
    c.ignore("dtype");
    return one({});
  };
  t["SequenceLength"] = [](OnnxCall& c) -> Results {
    return value_of(c.context, std::ssize(c.sequence()));
  };
  t["SequenceAt"] = [](OnnxCall& c) -> Results { return c.sequence()[position(c, 1, 0)]; };
  t["SequenceInsert"] = [](OnnxCall& c) {
    Sequence sequence = c.sequence();
    sequence.insert(sequence.begin() + position(c, 2, 1), c.input(1));
    return one(sequence);
  };
  t["SequenceErase"] = [](OnnxCall& c) {
    Sequence sequence = c.sequence();
    sequence.erase(sequence.begin() + position(c, 1, 0));
    return one(sequence);
  };
  t["ConcatFromSequence"] = [](OnnxCall& c) -> Results {
    const Sequence parts = c.sequence();
    if (parts.empty()) fail("its sequence is empty");
    const int rank = parts[0].rank();
    return c.flag("new_axis") ? stack(parts, c.axis(0, rank + 1)) : cat(parts, c.axis(0, rank));
  };
}

}  // namespace

void add_onnx_control(OnnxTable& t) {
  t.insert({{"If", branch}, {"Loop", loop}, {"Scan", scan}});
  t["OptionalGetElement"] = [](OnnxCall& c) { return Results(c.values); };
  t["OptionalHasElement"] = [](OnnxCall& c) -> Results {
    return full(c.context, {}, DType::boolean, c.has(0) ? 1 : 0);
  };
  add_sequences(t);
}

}  // namespace koila
