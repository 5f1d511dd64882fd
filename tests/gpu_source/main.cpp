// Runs the tests on the GPU's kernels. If they need new ones, a first run collects those.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <chrono>
#include <iostream>

#include "runtime/kernels/cuda/nvrtc/compiler.h"
#include "tests/gpu_source/emulator.h"
#include "tests/runtime/kernels/harness.h"

koila::testing::Emulator& koila::testing::emulator() {
  static Emulator instance(gpu::kernel_cache_folder() / "tests");
  return instance;
}

int main(int argc, char** argv) {
  koila::testing::Emulator& emulator = koila::testing::emulator();
  koila::substitute_cpu_backend(&emulator);
  koila::testing::gpu_is_emulated = true;
  auto start = std::chrono::steady_clock::now();
  const auto report = [&](const auto&... parts) {
    const auto end = std::chrono::steady_clock::now();
    const std::chrono::duration<double> time = end - std::exchange(start, end);
    std::cout << koila::concat(parts..., " in ", time.count(), " s\n") << std::flush;
  };

  int status = doctest::Context(argc, argv).run();
  if (status == 0 && emulator.is_collecting()) {
    report("collected kernels");
    emulator.stop_collecting();
    report("compiled them for sm_75, sm_90 and the host");
    status = doctest::Context(argc, argv).run();
  }
  report("ran ", emulator.kernels_run(), " of ", emulator.kernels_compiled(), " kernels, ",
         emulator.launches(), " times");
  return status != 0 || emulator.launches() == 0 ? 1 : 0;
}
