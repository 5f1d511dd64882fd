#pragma once

#include <cstdint>
#include <span>

#include "runtime/kernels/array.h"
#include "runtime/kernels/backend.h"
#include "runtime/kernels/map_pass.h"

namespace koila {

/// The arguments of koila::map. runtime/plan/pointwise.h describes the program.
struct MapCall {
  std::span<const Array> outputs;
  std::span<const Array> inputs;
  DimVector shape;
  DType compute = DType::f32;
  std::span<const std::int64_t> code;
  std::span<const MapConstant> constants;
  std::span<const std::int64_t> sinks;
  double divisor = 1;  // of reduced outputs, for means
};

void map(const Backend& backend, const MapCall& call);

/// `from` may be broadcast, and of another type.
void copy(const Backend& backend, const Array& to, const Array& from, Sink sink = Sink::assign);
void fill(const Backend& backend, const Array& to, double value);

}  // namespace koila
