#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include "runtime/kernels/cuda/gpu_backend.h"

namespace koila::testing {

/// The GPU's backend on CPU tensors. It starts with the kernels of the last run. Compiling others
/// one by one would be slow. So from the first that it lacks it only collects their source, and the
/// CPU's kernels give the results.
class Emulator final : public gpu::GpuBackend {
 public:
  explicit Emulator(std::filesystem::path cache);

  [[nodiscard]] bool is_collecting() const { return collecting_; }
  /// Compiles what it has collected, for the host and with NVRTC, and runs that source from now on.
  void stop_collecting();

  [[nodiscard]] std::size_t kernels_compiled() const { return kernels_.size(); }
  [[nodiscard]] std::size_t kernels_run() const;
  [[nodiscard]] std::int64_t launches() const;

  [[nodiscard]] Scratch allocate(std::int64_t bytes) const override;
  void map(const MapPass& pass) const override;
  void launch(const GridKernel& kernel, const Grid& grid) const override;
  void softmax(const Softmax& work) const override;
  void topk(const Topk& work) const override;
  void multiply(const Product& product) const override;
  [[nodiscard]] bool convolve(const Convolution& convolution) const override;

 private:
  struct Kernel {
    gpu::KernelSource source;
    gpu::LoadedKernel run;
    bool loaded = false;
    std::int64_t launches = 0;
  };

  [[nodiscard]] gpu::LoadedKernel load(const gpu::KernelSource& source) const override;
  [[nodiscard]] Fault* fault_record() const override { return &fault_; }
  void compile(const std::vector<Kernel*>& batch) const;
  void compile_all();
  /// After an operation. True if its kernels did not run.
  bool only_collected() const;

  std::filesystem::path cache_;
  std::filesystem::path list_;  // of the last run's kernels
  mutable bool collecting_ = false;
  mutable bool lacked_one_ = false;
  bool may_collect_ = true;
  mutable std::map<std::string, Kernel> kernels_;  // by their text
  mutable Fault fault_;
  mutable std::int64_t allocated_ = 0;
};

/// The one that the test program runs on.
Emulator& emulator();

}  // namespace koila::testing
