#include "runtime/api/process.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

#include "runtime/memory/gpu_allocator.h"
#include "runtime/plan/machine.h"

namespace koila {

void set_up_process(bool tf32) {
  own_gpu_allocator();
  // LibTorch's default does not heed a CPU quota, and scratch grows with the threads.
  at::set_num_threads(this_machine(false).threads);
  at::globalContext().setAllowTF32CuBLAS(tf32);
  at::globalContext().setAllowTF32CuDNN(tf32);  // which LibTorch allows unless it is told
}

}  // namespace koila
