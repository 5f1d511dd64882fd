// Checks a map, and turns it into passes. Outputs that are reduced over different dimensions get a
// pass each: then a reduction needs room for a tile of totals only, however large its output is.

#include "runtime/kernels/map.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <limits>

namespace koila {
namespace {

using Kind = MapStep::Kind;
using MapOutputs = c10::SmallVector<std::size_t, kMaxMapOutputs>;

std::int64_t register_of(const MapCall& call, std::size_t output) { return call.sinks[2 * output]; }
Sink sink_of(const MapCall& call, std::size_t output) {
  return static_cast<Sink>(call.sinks[(2 * output) + 1]);
}
bool reads_output(Sink sink) { return sink >= Sink::sum_into; }

ReduceOp reduction_of(Sink sink) {
  if (sink == Sink::sum || sink == Sink::sum_into) {
    return ReduceOp::sum;
  }
  return sink == Sink::max || sink == Sink::max_into ? ReduceOp::max : ReduceOp::min;
}

bool broadcasts_to(const Array& array, const DimVector& shape) {
  return std::ranges::equal(array.sizes, shape,
                            [](auto size, auto whole) { return size == whole || size == 1; });
}

/// Returns the number of registers.
std::int64_t check_code(const MapCall& call) {
  require(call.compute == compute_type(call.compute), "map cannot compute in ", call.compute);
  require(call.code.size() % kInstructionWidth == 0, "map's code ends within an instruction");
  std::int64_t registers = std::ssize(call.inputs) + std::ssize(call.constants);
  for (std::size_t at = 0; at < call.code.size(); at += kInstructionWidth, ++registers) {
    const std::int64_t number = call.code[at];
    require(number >= 0 && number < kOpcodeCount, "map has no opcode ", number);
    const auto opcode = static_cast<Opcode>(number);
    require(call.compute != DType::i64 || takes_integers(opcode), "map's opcode ", number,
            " does not take integers");
    for (const std::int64_t source : call.code.subspan(at + 1, operand_count(opcode))) {
      require(source >= 0 && source < registers, "map reads register ", source,
              " before it is set");
    }
  }
  require(registers <= kMaxMapRegisters && call.inputs.size() <= kMaxMapInputs &&
              call.outputs.size() <= kMaxMapOutputs,
          "map takes at most ", kMaxMapInputs, " inputs, ", kMaxMapOutputs, " outputs and ",
          kMaxMapRegisters, " registers");
  return registers;
}

void check(const MapCall& call) {
  const std::int64_t registers = check_code(call);
  const Array whole{.dtype = call.compute, .sizes = call.shape};
  for (const Array& input : call.inputs) {
    require(broadcasts_to(input, call.shape), "map cannot broadcast ", input, " to ", whole);
  }
  require(call.sinks.size() == 2 * call.outputs.size(), "map needs one sink for each output");
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    const Array& output = call.outputs[i];
    const std::int64_t sink = call.sinks[(2 * i) + 1];
    require(sink >= 0 && sink <= static_cast<int>(Sink::min_into), "map has no sink ", sink);
    require(register_of(call, i) >= 0 && register_of(call, i) < registers, "map has no register ",
            register_of(call, i));
    const bool fits = sink_of(call, i) == Sink::assign ? output.sizes == call.shape
                                                       : broadcasts_to(output, call.shape);
    require(fits, "map cannot write ", whole, " to ", output);
    require(is_writable(output), "map's output ", output, " overlaps itself");
  }
}

/// Orders the work for some of the outputs, and leaves out what they do not need.
class PassBuilder {
 public:
  PassBuilder(const MapCall& call, MapPass& pass) : call_(call), pass_(pass) {
    step_of_.fill(-1);
    pass.compute = call.compute;
    pass.constants = call.constants;
  }

  void build(MapOutputs outputs) {
    // In this order each value is written as soon as it exists, so it can be computed in place.
    std::ranges::sort(outputs, {}, [&](std::size_t i) { return register_of(call_, i); });
    mark_needed(outputs);
    // Operands are numbered in the order in which they get a say in the order of the loops.
    add_outputs(outputs, /*whole=*/true);
    for (std::size_t i = 0; i < call_.inputs.size(); ++i) {
      input_operands_[i] = needed_[i] ? add_operand(call_.inputs[i]) : 0;
    }
    add_outputs(outputs, /*whole=*/false);
    for (const std::size_t output : outputs) {
      is_whole(output) ? emit_store(output) : emit_reduction(output);
    }
    assign_slots();
    pass_.loops = loops_over(call_.shape, arrays_);
  }

 private:
  [[nodiscard]] bool is_whole(std::size_t output) const {
    return call_.outputs[output].sizes == call_.shape;
  }
  [[nodiscard]] std::int64_t first_instruction() const {
    return std::ssize(call_.inputs) + std::ssize(call_.constants);
  }
  [[nodiscard]] std::span<const std::int64_t> instruction(std::int64_t reg) const {
    const auto words = call_.code.subspan((reg - first_instruction()) * kInstructionWidth);
    return words.first(1 + operand_count(static_cast<Opcode>(words[0])));
  }

  void mark_needed(const MapOutputs& outputs) {
    for (const std::size_t output : outputs) {
      needed_.set(register_of(call_, output));
    }
    for (auto reg = register_of(call_, outputs.back()); reg >= first_instruction(); --reg) {
      for (const std::int64_t source : instruction(reg).subspan(1)) {
        needed_[source] = needed_[source] || needed_[reg];
      }
    }
  }

  void add_outputs(const MapOutputs& outputs, bool whole) {
    for (const std::size_t output : outputs) {
      if (is_whole(output) == whole) {
        output_operands_[output] = add_operand(call_.outputs[output]);
      }
    }
  }

  std::uint8_t add_operand(const Array& array) {
    arrays_.push_back(&array);
    pass_.operands.push_back({.data = array.data, .dtype = array.dtype});
    return static_cast<std::uint8_t>(arrays_.size() - 1);
  }

  std::uint8_t emit(const MapStep& step) {
    pass_.steps.push_back(step);
    return static_cast<std::uint8_t>(pass_.steps.size() - 1);
  }

  // NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxMapRegisters
  std::uint8_t value(std::int64_t reg) {
    if (step_of_[reg] < 0) {
      MapStep step;
      if (reg < std::ssize(call_.inputs)) {
        step = {.kind = Kind::load, .index = input_operands_[reg]};
      } else if (reg < first_instruction()) {
        step = {.kind = Kind::constant,
                .index = static_cast<std::uint8_t>(reg - std::ssize(call_.inputs))};
      } else {
        const auto words = instruction(reg);
        step = {.kind = Kind::compute, .opcode = static_cast<Opcode>(words[0])};
        for (std::size_t i = 1; i < words.size(); ++i) {
          step.sources[i - 1] = value(words[i]);
        }
      }
      step_of_[reg] = emit(step);
    }
    return static_cast<std::uint8_t>(step_of_[reg]);
  }

  void emit_store(std::size_t output) {
    for (std::int64_t i = 0; i < std::ssize(call_.inputs); ++i) {
      if (needed_[i] && call_.inputs[i].data == call_.outputs[output].data) {
        value(i);  // before it is gone
      }
    }
    const std::uint8_t operand = output_operands_[output];
    std::uint8_t source = value(register_of(call_, output));
    if (const Sink sink = sink_of(call_, output); reads_output(sink)) {
      constexpr std::array kOpcodes{Opcode::add, Opcode::maximum, Opcode::minimum};
      const std::uint8_t before = emit({.kind = Kind::load, .index = operand});
      source = emit({.kind = Kind::compute,
                     .opcode = kOpcodes[static_cast<int>(reduction_of(sink))],
                     .sources = {before, source}});
    }
    emit({.kind = Kind::store, .sources = {source}, .index = operand});
  }

  void emit_reduction(std::size_t output) {
    const Sink sink = sink_of(call_, output);
    emit({.kind = Kind::reduce,
          .sources = {value(register_of(call_, output))},
          .slot = static_cast<std::uint8_t>(pass_.reductions.size())});
    pass_.reductions.push_back({.reduction = reduction_of(sink),
                                .into = reads_output(sink),
                                .operand = output_operands_[output],
                                .divisor = call_.divisor});
  }

  /// Values share a slot when their lives do not overlap, which keeps a tile's slots in cache.
  void assign_slots() {
    auto& steps = pass_.steps;
    std::array<std::size_t, kMaxMapSteps> last_use{};
    for (std::size_t at = 0; at < steps.size(); ++at) {
      for (int i = 0; i < source_count(steps[at]); ++i) {
        last_use[steps[at].sources[i]] = at;
      }
    }
    std::bitset<kMaxMapSteps> taken;
    for (std::size_t at = 0; at < steps.size(); ++at) {
      MapStep& step = steps[at];
      for (int i = 0; i < source_count(step); ++i) {
        if (last_use[step.sources[i]] == at) {
          taken.reset(steps[step.sources[i]].slot);
        }
      }
      if (step.kind != Kind::store && step.kind != Kind::reduce) {
        while (taken[step.slot]) {
          ++step.slot;
        }
        taken.set(step.slot);
        pass_.slots = std::max(pass_.slots, step.slot + 1);
        step.overwritten = step.kind == Kind::load && is_stored_between(step, at, last_use[at]);
      }
    }
  }

  [[nodiscard]] bool is_stored_between(const MapStep& load, std::size_t from,
                                       std::size_t to) const {
    return std::ranges::any_of(std::span(pass_.steps).subspan(from, to - from), [&](auto& step) {
      return step.kind == Kind::store &&
             pass_.operands[step.index].data == pass_.operands[load.index].data;
    });
  }

  const MapCall& call_;
  MapPass& pass_;
  std::bitset<kMaxMapRegisters> needed_;
  std::array<int, kMaxMapRegisters> step_of_{};
  std::array<std::uint8_t, kMaxMapInputs> input_operands_{};
  std::array<std::uint8_t, kMaxMapOutputs> output_operands_{};
  c10::SmallVector<const Array*, kMaxOperands> arrays_;
};

void run_pass(const Backend& backend, const MapCall& call, const MapOutputs& outputs) {
  MapPass pass;
  PassBuilder(call, pass).build(outputs);
  backend.map(pass);
}

void run_passes(const Backend& backend, const MapCall& call) {
  MapOutputs whole;
  MapOutputs reduced;
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    (call.outputs[i].sizes == call.shape ? whole : reduced).push_back(i);
  }
  while (!reduced.empty()) {
    MapOutputs alike;
    MapOutputs others;
    for (const std::size_t i : reduced) {
      (call.outputs[i].sizes == call.outputs[reduced[0]].sizes ? alike : others).push_back(i);
    }
    if (others.empty()) {
      whole.append(alike);  // whole outputs may overwrite inputs, so they belong to the last pass
    } else {
      run_pass(backend, call, alike);
    }
    reduced = others;
  }
  if (!whole.empty()) {
    run_pass(backend, call, whole);
  }
}

void fill_with(const Backend& backend, const Array& to, DType compute, MapConstant constant) {
  const std::array<std::int64_t, 2> sinks{0, static_cast<int>(Sink::assign)};
  if (element_count(to.sizes) > 0) {
    run_passes(backend, {.outputs = {&to, 1},
                         .shape = to.sizes,
                         .compute = compute,
                         .constants = {&constant, 1},
                         .sinks = sinks});
  }
}

}  // namespace

void map(const Backend& backend, const MapCall& call) {
  check(call);
  if (element_count(call.shape) > 0) {
    run_passes(backend, call);
    return;
  }
  for (std::size_t i = 0; i < call.outputs.size(); ++i) {
    if (const Sink sink = sink_of(call, i); sink != Sink::assign && !reads_output(sink)) {
      fill_with(backend, call.outputs[i], call.compute,
                {.real = identity_of<double>(reduction_of(sink)) / call.divisor,
                 .integer = identity_of<std::int64_t>(reduction_of(sink))});
    }
  }
}

void copy(const Backend& backend, const Array& to, const Array& from, Sink sink) {
  const std::array<std::int64_t, 2> sinks{0, static_cast<int>(sink)};
  map(backend, {.outputs = {&to, 1},
                .inputs = {&from, 1},
                .shape = to.sizes,
                .compute = compute_type(from.dtype),
                .sinks = sinks});
}

void fill(const Backend& backend, const Array& to, double value) {
  fill_with(backend, to, compute_type(to.dtype), {.real = value, .integer = to_integer(value)});
}

}  // namespace koila
