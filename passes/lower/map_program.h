#pragma once

#include <optional>
#include <vector>

#include "compiler/ir/layout.h"
#include "runtime/plan/pointwise.h"

namespace koila {

/// One call of koila::map, while it is put together.
class MapProgram {
 public:
  struct Register {
    enum class Kind : std::uint8_t { input, constant, instruction };
    Kind kind = Kind::input;
    int number = 0;
  };

  MapProgram(Shape shape, DType compute) : shape_(std::move(shape)), compute_(compute) {}

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] DType compute() const { return compute_; }
  /// True if one more node fits, when `waiting` values still need outputs.
  [[nodiscard]] bool has_room(std::size_t waiting) const;
  [[nodiscard]] bool writes(BufferId buffer) const;
  /// The order of the inputs that fill the shape, which outputs do well to share.
  [[nodiscard]] Order order() const;

  Register input(const View& view);
  Register constant(const Scalar& value);
  Register instruction(Opcode opcode, const std::vector<Register>& operands);
  void output(const View& view, Register value, Sink sink);

  /// None if there is no output.
  [[nodiscard]] std::optional<Call> call(std::string source) const;

 private:
  struct Instruction {
    Opcode opcode;
    std::vector<Register> operands;
  };
  struct Output {
    View view;
    Register value;
    Sink sink;
  };

  [[nodiscard]] Size number(Register value) const;

  Shape shape_;
  DType compute_;
  std::vector<View> inputs_;
  std::vector<Scalar> constants_;
  std::vector<Instruction> code_;
  std::vector<Output> outputs_;
};

/// The type that koila::map works in for values of this one.
DType compute_type(DType dtype);

/// The sink that merges into what an output already holds.
Sink into(Sink merge);

}  // namespace koila
