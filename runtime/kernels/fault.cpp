#include "runtime/kernels/fault.h"

#include "runtime/support/fail.h"
#include "runtime/support/index_error.h"

namespace koila {

void raise_fault(const Fault& fault) {
  if (fault.kind == Fault::Kind::index) {
    throw IndexError(
        concat("index ", fault.index, " is out of range for a dimension of size ", fault.size),
        fault.index);
  }
  if (fault.kind == Fault::Kind::division) {
    fail("integer division by zero");
  }
}

}  // namespace koila
