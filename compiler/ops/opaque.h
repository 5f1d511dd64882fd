#pragma once

// koila::opaque calls a pure ATen function that has no definition. Its attributes hold what
// compiler/import/compose/opaque.h has found out about that function:
//
//   call                 its name, with the overload
//   form                 a letter for each argument: t for the next operand, n for None, v for the
//                        attribute argN, l for a list of argN operands, and f for a list of argN
//                        floats, which are argN.0, argN.1 and so on
//   dtypeN, shapeN       its results
//   splitN               an index that it is parallel in: its dimension in each operand and then
//                        in each result, or -1
//   trains               for each operand, 1 if LibTorch has its gradient, - if it leaves that
//                        undefined, and else 0
//   forward, backward    [slope, base]: the scratch is slope * growing_bytes + base

#include "compiler/ir/signature.h"

namespace koila {

constexpr std::string_view kOpaque = "koila::opaque";

/// The bytes of those operands and results whose size is free, or that a split slices.
Size growing_bytes(const Signature& opaque);

}  // namespace koila
