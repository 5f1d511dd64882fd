#pragma once

#include <cstdint>

#include "runtime/shape/size.h"

namespace koila {

/// What a footprint depends on besides the batch. The runtime binds these symbols at load.
struct Machine {
  int threads = 1;
  bool portable = false;  // koila:: kernels take the forms with least scratch, and no oneDNN
  bool cuda = false;
};

/// The CPU threads that this process may use, and the kernels that this build has.
Machine this_machine(bool cuda);

Symbol threads_symbol();
Symbol portable_symbol();  // 0 or 1
Symbol cuda_symbol();      // 0 or 1
void bind(Bindings& bindings, const Machine& machine);

/// What an allocation of this size counts for in the budget, with the allocator's rounding.
std::int64_t charged_bytes(std::int64_t bytes, bool cuda);

/// Held back from every budget, for memory that no kernel declares.
std::int64_t reserve_bytes(const Machine& machine);

}  // namespace koila
