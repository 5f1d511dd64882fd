// Takes the place of runtime/kernels/cuda/cudart/cuda_backend.cpp. The CPU's forms are queued for
// the generated kernels, which tests/gpu_source checks. Products and convolutions go through ATen
// as on a GPU.

#include <vector>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cuda/cudart/context.h"
#include "runtime/kernels/cuda/gpu_backend.h"
#include "tests/gpu/stand_in/streams.h"

namespace koila {
namespace {

void start_later(std::function<void()> kernel) {
  stand_in::enqueue(cuda::current_stream(), std::move(kernel));
}

class StandInBackend final : public gpu::GpuBackend {
 public:
  StandInBackend() : GpuBackend({c10::kCUDA, 0}) {}

  void map(const MapPass& pass) const override {
    GpuBackend::map(pass);  // for its scratch
    const std::vector constants(pass.constants.begin(), pass.constants.end());
    start_later([pass = pass, constants, fault = fault_record()]() mutable {
      pass.constants = constants;
      try {
        cpu::map(pass);
      } catch (const Error&) {
        *fault = {.kind = Fault::Kind::division};  // the only fault of a map
      }
    });
  }

  void launch(const GridKernel& kernel, const Grid& grid) const override {
    // An item at a time, as on a GPU, where a fault is recorded and not thrown.
    const auto run = [grid, fault = fault_record()](const auto& chosen) {
      chosen.with_types([&]<class... Types>(Types...) {
        Strip strip{.count = 1, .fault = fault};
        for (strip.outer = 0; strip.outer < grid.outer; ++strip.outer) {
          for (strip.along = 0; strip.along < grid.along; ++strip.along) {
            for (strip.first = 0; strip.first < grid.inner; ++strip.first)
              chosen.template run<1, Types...>(strip);
          }
        }
      });
    };
    start_later([run, kernel] { std::visit(run, kernel); });
  }

  void softmax(const Softmax& work) const override {
    start_later([work] { cpu::softmax(work); });
  }

  void topk(const Topk& work) const override {
    start_later([work] { cpu::topk(work); });
  }

 private:
  [[nodiscard]] gpu::LoadedKernel load(const gpu::KernelSource& /*source*/) const override {
    return [](const gpu::Launch& /*launch*/) {};
  }
  [[nodiscard]] Fault* fault_record() const override { return cuda::fault_record(); }
};

}  // namespace

const Backend& cuda_backend() {
  static const auto* const kBackend = new StandInBackend();
  return *kBackend;
}

}  // namespace koila
