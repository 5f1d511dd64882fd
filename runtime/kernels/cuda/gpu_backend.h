#pragma once

#include <c10/core/Device.h>

#include <algorithm>
#include <functional>
#include <mutex>
#include <string>
#include <unordered_map>

#include "runtime/kernels/backend.h"
#include "runtime/kernels/cuda/source.h"

namespace koila::gpu {

struct Launch {
  unsigned blocks = 1;
  unsigned shares = 1;  // the grid's second dimension
  unsigned threads = 1;
  const void* arguments = nullptr;
};

/// Queues the kernel, with a copy of its arguments.
using LoadedKernel = std::function<void(const Launch&)>;

/// A GPU's form of every kernel: generated source, and ATen for products and convolutions. A
/// subclass only compiles and starts that source, so tests can run all the rest on a CPU.
class GpuBackend : public Backend {
 public:
  explicit GpuBackend(c10::Device device) : device_(device) {}

  [[nodiscard]] Scratch allocate(std::int64_t bytes) const override;
  void map(const MapPass& pass) const override;
  void launch(const GridKernel& kernel, const Grid& grid) const override;
  void softmax(const Softmax& work) const override;
  void topk(const Topk& work) const override;
  void multiply(const Product& product) const override;
  [[nodiscard]] bool convolve(const Convolution& convolution) const override;

 protected:
  /// Called once for each kernel.
  [[nodiscard]] virtual LoadedKernel load(const KernelSource& source) const = 0;
  /// Where this thread's kernels report bad data.
  [[nodiscard]] virtual Fault* fault_record() const = 0;

  [[nodiscard]] c10::Device device() const { return device_; }

 private:
  template <class MakeSource>
  void start(const std::string& key, const MakeSource& make_source, const Launch& launch) const {
    std::unique_lock lock(mutex_);
    LoadedKernel& kernel = kernels_[key];
    if (!kernel) kernel = load(make_source());
    lock.unlock();
    kernel(launch);
  }
  /// `type` is one of the templates in cuda/device, with its parameters.
  template <class Arguments>
  void start_instance(const char* name, const std::string& type, const Arguments& arguments,
                      unsigned blocks, unsigned threads) const;
  void run_pass(const MapPass& pass, bool may_share) const;

  c10::Device device_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::string, LoadedKernel> kernels_;
};

/// Enough blocks for the items, up to a number that fills any device. Kernels loop over the rest.
inline unsigned blocks_for(std::int64_t items, std::int64_t per_block) {
  constexpr std::int64_t kMost = std::int64_t{1} << 16U;
  return static_cast<unsigned>(std::min((items + per_block - 1) / per_block, kMost));
}

}  // namespace koila::gpu
