#pragma once

// One traversal of a map's shape, as the devices receive it.

#include <cstdint>
#include <limits>
#include <type_traits>

#include "runtime/kernels/arithmetic.h"
#include "runtime/kernels/loops.h"

namespace koila {

/// A constant of a program, in both the forms that it may be needed in.
struct MapConstant {
  double real = 0;
  std::int64_t integer = 0;
};

template <class T>
KOILA_SHARED T value_of(const MapConstant& constant) {
  if constexpr (std::is_integral_v<T>) {
    return constant.integer;
  } else {
    return static_cast<T>(constant.real);
  }
}

enum class ReduceOp : std::uint8_t { sum, max, min };

template <class T>
KOILA_SHARED T identity_of(ReduceOp reduction) {
  using Limits = std::numeric_limits<T>;
  if (reduction == ReduceOp::sum) {
    return 0;
  }
  if constexpr (Limits::has_infinity) {
    return reduction == ReduceOp::max ? -Limits::infinity() : Limits::infinity();
  } else {
    return reduction == ReduceOp::max ? Limits::min() : Limits::max();
  }
}

template <class T>
KOILA_SHARED T combine(ReduceOp reduction, T a, T b) {
  if (reduction == ReduceOp::sum) {
    return compute(Opcode::add, a, b);
  }
  return reduction == ReduceOp::max ? compute(Opcode::maximum, a, b)
                                    : compute(Opcode::minimum, a, b);
}

/// What long reductions of T are kept in.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, std::int64_t, double>;

struct MapStep {
  enum class Kind : std::uint8_t { load, constant, compute, store, reduce };
  Kind kind = Kind::load;
  Opcode opcode = Opcode::neg;
  std::array<std::uint8_t, 3> sources{};  // earlier steps
  std::uint8_t index = 0;                 // of the operand, or of the constant
  std::uint8_t slot = 0;                  // where the value lives, or which reduction this is
  bool overwritten = false;               // a load whose memory a store changes while it is in use
};

struct MapOperand {
  void* data = nullptr;
  DType dtype = DType::f32;
};

struct MapReduction {
  ReduceOp reduction = ReduceOp::sum;
  bool into = false;  // what the output holds takes part
  std::uint8_t operand = 0;
  double divisor = 1;  // of a floating result
};

/// The number to write to an output that holds `before`.
template <class T>
KOILA_SHARED T finished(const MapReduction& reduction, T total, T before) {
  if constexpr (std::is_floating_point_v<T>) {
    total = reduction.divisor == 1 ? total : total / reduction.divisor;
  }
  return reduction.into ? combine(reduction.reduction, before, total) : total;
}

/// Every register, and for each output a load, an instruction and a store.
constexpr int kMaxMapSteps = kMaxMapRegisters + (3 * kMaxMapOutputs);

#ifndef KOILA_GPU
/// The shape is not empty, and all reductions are over the same loops.
struct MapPass {
  DType compute = DType::f32;
  c10::SmallVector<MapOperand, kMaxOperands> operands;
  c10::SmallVector<MapStep, kMaxMapSteps> steps;
  c10::SmallVector<MapReduction, kMaxMapOutputs> reductions;
  std::span<const MapConstant> constants;
  int slots = 0;
  Loops loops;
};

inline bool is_reduced(const MapPass& pass, const Loop& loop) {
  return !pass.reductions.empty() && loop.strides[pass.reductions[0].operand] == 0;
}

inline int source_count(const MapStep& step) {
  if (step.kind == MapStep::Kind::compute) {
    return operand_count(step.opcode);
  }
  return step.kind == MapStep::Kind::store || step.kind == MapStep::Kind::reduce ? 1 : 0;
}
#endif

}  // namespace koila
