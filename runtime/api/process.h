#pragma once

namespace koila {

/// The settings of a process that is Koila's own, before its first tensor. The library changes
/// none of them in its host. With `tf32`, a GPU may round the float32 operands of products and
/// convolutions to 10 bits.
void set_up_process(bool tf32);

}  // namespace koila
