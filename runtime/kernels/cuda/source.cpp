#include "runtime/kernels/cuda/source.h"

#include <array>

#include "runtime/support/fail.h"

namespace koila::gpu {

std::string_view prelude() {
  static constexpr char kText[] =
#include "gpu_prelude.inc"
      ;
  return {kText, sizeof(kText) - 1};
}

std::string entry_name(const KernelSource& kernel, std::size_t place_in_program) {
  return concat("koila_", kernel.name, "_", place_in_program);
}

std::string program_of(std::span<const KernelSource> kernels) {
  std::string program(prelude());
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    program += concat("namespace koila::gpu::kernel", i, " {\n", kernels[i].text,
                      "extern \"C\" __global__ void __launch_bounds__(kThreads) ",
                      entry_name(kernels[i], i),
                      "(KOILA_BY_VALUE(Kernel::Arguments) arguments) {\n"
                      "  Kernel::run(arguments);\n}\n}\n");
  }
  return program;
}

std::string_view type_name(DType dtype) {
  constexpr std::array kNames{"float",        "double",       "c10::Half",    "c10::BFloat16",
                              "std::int64_t", "std::int32_t", "std::int16_t", "std::int8_t",
                              "std::uint8_t", "Boolean"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

}  // namespace koila::gpu
