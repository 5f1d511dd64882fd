// ATen's fused attention has no CPU kernels for the stand-in to run, so this gives it some.

#include "tests/support/fused_attention.h"

namespace {

[[gnu::constructor]] void add_kernels() { koila::testing::register_fused_attention(); }

}  // namespace
