#pragma once

// What LibTorch can say of an ATen function that Koila has no definition for: its schema, and what
// it does with made-up tensors.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compiler/import/compose/shapes.h"

namespace koila {

/// std::monostate is None.
using OpaqueValue = std::variant<std::monostate, bool, Size, double, std::string, Shape,
                                 std::vector<double>, Expr, std::vector<Expr>>;

struct OpaqueArgument {
  std::string name;  // as in the schema
  OpaqueValue value;
};

struct OpaqueCall {
  std::string function;                // "aten::xlogy.Tensor"
  std::vector<OpaqueValue> arguments;  // all of the schema's, in order
  bool pointwise = false;
  bool returns_many = false;  // a tuple or a list
  std::vector<Shape> shapes;  // that a probe gives the operands
};

/// True if a plan may call some overload of this function, such as "aten::digamma", if it is not
/// random, and if its results' sizes do not depend on the data.
bool can_be_opaque(const std::string& name);

/// The overload that takes these arguments, if there is one that a plan may call.
std::optional<OpaqueCall> resolve_call(const std::string& name,
                                       const std::vector<OpaqueArgument>& arguments);

std::vector<Expr> operands_of(const OpaqueCall& call);

struct Probe {
  std::vector<Type> results;
  std::vector<std::size_t> aliased;  // the operands whose memory a result shares
  std::int64_t peak_bytes = 0;       // beside the operands
  Ints reached;                      // the wanted operands that autograd has a gradient for
};

/// Runs the call on the CPU at these sizes: its gradient by the `wanted` operands, or with none of
/// those, the function itself. Throws Error if LibTorch does.
Probe probe(const OpaqueCall& call, const Bindings& sizes, const Ints& wanted = {});

}  // namespace koila
