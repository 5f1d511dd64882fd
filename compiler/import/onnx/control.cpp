// ONNX's control flow and sequences, all of which are resolved while the file is read.

#include <algorithm>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

using OnnxValues = std::vector<OnnxValue>;

const OnnxGraph& body_of(OnnxCall& c, std::string_view name) {
  return *c.get<std::shared_ptr<const OnnxGraph>>(name);
}

Results branch(OnnxCall& c) {
  const OnnxGraph& yes = body_of(c, "then_branch");
  const OnnxGraph& no = body_of(c, "else_branch");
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

Results loop(OnnxCall& c) {
  const OnnxGraph& body = body_of(c, "body");
  if (c.values.size() < 2) fail("it lacks inputs");
  const std::int64_t count = c.has(0) ? fixed(c.context, c.context.size(c.input(0))) : INT64_MAX;
  OnnxValues state(c.values.begin() + 1, c.values.end());
  if (!c.has(1)) state[0] = full(c.context, {}, DType::boolean, 1);
  std::vector<Sequence> collected;
  for (std::int64_t i = 0; i < count && (!c.has(1) || c.context.number(tensor_in(state[0])) != 0);
       ++i) {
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
