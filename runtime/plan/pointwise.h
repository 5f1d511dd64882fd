#pragma once

// The programs that the kernel koila::map runs, once for each element of a shape.
//
// A program names values by register. Its inputs come first, then its constants, then one register
// for each instruction. Truth values are 0 and 1, and any other number counts as true.

#include <cstdint>

namespace koila {

/// Plans store these numbers: add at the end, and never reorder.
enum class Opcode : std::uint8_t {
  // One operand.
  neg,
  abs,
  sign,
  floor,
  ceil,
  round,
  trunc,
  reciprocal,
  sqrt,
  rsqrt,
  exp,
  expm1,
  log,
  log1p,
  sin,
  cos,
  tan,
  asin,
  acos,
  atan,
  sinh,
  cosh,
  tanh,
  asinh,
  acosh,
  atanh,
  erf,
  sigmoid,
  relu,
  gelu,
  gelu_tanh,
  logical_not,
  isnan,
  isinf,
  // Two operands.
  add,
  sub,
  mul,
  div,  // integers round towards zero
  pow,
  fmod,       // takes the sign of a
  remainder,  // takes the sign of b
  maximum,
  minimum,
  eq,
  ne,
  lt,
  le,
  logical_and,
  logical_or,
  logical_xor,
  bitwise_and,
  bitwise_or,
  bitwise_xor,
  relu_backward,       // b <= 0 ? 0 : a
  gelu_backward,       // a * gelu'(b)
  gelu_tanh_backward,  // a * gelu_tanh'(b)
  // Three operands.
  where,  // a ? b : c
};

/// An instruction is four numbers: an opcode and three registers, of which unused ones are 0.
constexpr int kInstructionWidth = 4;

/// How a register reaches an output. An output has the program's shape, with 1 for each dimension
/// that is reduced. Plans store these numbers too.
enum class Sink : std::uint8_t {
  assign,  // nothing is reduced
  sum,
  max,
  min,  // the output is overwritten
  sum_into,
  max_into,
  min_into,  // what the output holds takes part
};

/// Limits of one program. The compiler starts another program before it passes them.
constexpr int kMaxMapInputs = 16;
constexpr int kMaxMapOutputs = 8;
constexpr int kMaxMapRegisters = 64;

}  // namespace koila
