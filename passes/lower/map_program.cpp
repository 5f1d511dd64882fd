#include "passes/lower/map_program.h"

#include <algorithm>

#include "compiler/ir/operator.h"
#include "runtime/cost/scratch.h"

namespace koila {
namespace {

constexpr std::size_t kMostOperands = 3;

/// In the flops of a matrix product, which is what the plan's clock counts.
std::int64_t work_of(Opcode opcode) {
  const bool transcendental =
      (opcode >= Opcode::exp && opcode <= Opcode::gelu_tanh && opcode != Opcode::relu) ||
      opcode == Opcode::pow || opcode == Opcode::gelu_backward ||
      opcode == Opcode::gelu_tanh_backward;
  return transcendental ? 30 : 4;
}

}  // namespace

bool MapProgram::has_room(std::size_t waiting) const {
  return inputs_.size() + kMostOperands <= kMaxMapInputs &&
         outputs_.size() + waiting < kMaxMapOutputs &&
         inputs_.size() + constants_.size() + code_.size() + kMostOperands < kMaxMapRegisters;
}

bool MapProgram::writes(BufferId buffer) const {
  return std::ranges::any_of(outputs_,
                             [&](const Output& output) { return output.view.buffer == buffer; });
}

Order MapProgram::order() const {
  for (const View& input : inputs_) {
    if (input.shape != shape_) continue;
    if (Order own = order_of(input); own != row_major(shape_.size())) return own;
  }
  return row_major(shape_.size());
}

MapProgram::Register MapProgram::input(const View& view) {
  const View padded = with_rank(view, shape_.size());
  auto found = std::ranges::find(inputs_, padded);
  if (found == inputs_.end()) found = inputs_.insert(found, padded);
  return {Register::Kind::input, static_cast<int>(found - inputs_.begin())};
}

MapProgram::Register MapProgram::constant(const Scalar& value) {
  auto found = std::ranges::find_if(
      constants_, [&](const Scalar& other) { return same_literal(other, value); });
  if (found == constants_.end()) found = constants_.insert(found, value);
  return {Register::Kind::constant, static_cast<int>(found - constants_.begin())};
}

MapProgram::Register MapProgram::instruction(Opcode opcode, const std::vector<Register>& operands) {
  code_.push_back({opcode, operands});
  return {Register::Kind::instruction, static_cast<int>(code_.size()) - 1};
}

void MapProgram::output(const View& view, Register value, Sink sink) {
  outputs_.push_back({view, value, sink});
}

Size MapProgram::number(Register value) const {
  std::int64_t before = 0;
  if (value.kind != Register::Kind::input) before += std::ssize(inputs_);
  if (value.kind == Register::Kind::instruction) before += std::ssize(constants_);
  return before + value.number;
}

std::optional<Call> MapProgram::call(std::string source) const {
  if (outputs_.empty()) return std::nullopt;
  Shape code;
  std::int64_t work = 0;
  for (const auto& [opcode, operands] : code_) {
    const std::size_t end = code.size() + kInstructionWidth;
    code.emplace_back(static_cast<std::int64_t>(opcode));
    for (const Register operand : operands) code.push_back(number(operand));
    code.resize(end);
    work += work_of(opcode);
  }
  std::vector<View> views;
  std::vector<Shape> reduced;
  Shape sinks;
  for (const auto& [view, value, sink] : outputs_) {
    views.push_back(view);
    sinks.insert(sinks.end(), {number(value), static_cast<std::int64_t>(sink)});
    if (sink != Sink::assign) reduced.push_back(view.shape);
  }
  return Call{"koila::map",
              {views, inputs_, shape_, compute_, code, constants_, sinks},
              {},
              map_scratch(shape_, reduced),
              product(shape_) * work,
              std::move(source)};
}

DType compute_type(DType dtype) {
  if (dtype == DType::f64) return dtype;
  return is_floating(dtype) || dtype == DType::boolean ? DType::f32 : DType::i64;
}

Sink into(Sink merge) {
  if (merge == Sink::sum) return Sink::sum_into;
  if (merge == Sink::max) return Sink::max_into;
  return merge == Sink::min ? Sink::min_into : merge;
}

}  // namespace koila
