#pragma once

// koila::opaque calls a pure ATen function that has no definition. Its attributes hold what
// compiler/import/compose/opaque.h has found out about that function:
//
//   call                 its name, with the overload
//   arguments            a list, in which NextOperand stands for each of the `inputs` operands
//   results              a list of their types, in which sizes along a split do not count
//   splits               a list of the indices that it is parallel in. Each has its dimension in
//                        each operand and then in each result, or -1
//   trains, ignores      the operands that LibTorch has a gradient for, and those whose gradient it
//                        leaves undefined
//   forward, backward    [slope, base]: the scratch is slope * growing_bytes + base

#include "compiler/ir/signature.h"

namespace koila {

/// The bytes of those operands and results whose size is free, or that a split slices.
Size growing_bytes(const Signature& opaque);

}  // namespace koila
