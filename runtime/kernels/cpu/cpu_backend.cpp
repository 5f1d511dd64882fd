#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"

namespace koila {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(bool onednn) : onednn_(onednn) {}

  [[nodiscard]] Scratch allocate(std::int64_t bytes) const override { return cpu::allocate(bytes); }
  void map(const MapPass& pass) const override { cpu::map(pass); }
  void launch(const GridKernel& kernel, const Grid& grid) const override {
    cpu::launch(kernel, grid);
  }
  void softmax(const Softmax& work) const override { cpu::softmax(work); }
  void topk(const Topk& work) const override { cpu::topk(work); }
  void multiply(const Product& product) const override { cpu::multiply(product, onednn_); }
  [[nodiscard]] bool convolve(const Convolution& convolution) const override {
    return onednn_ && !is_pointwise(convolution.window) && cpu::onednn_convolve(convolution);
  }

 private:
  bool onednn_;
};

}  // namespace

const Backend& cpu_backend(bool onednn) {
  static const CpuBackend kFast(true);
  static const CpuBackend kPortable(false);
  return onednn ? kFast : kPortable;
}

#ifndef KOILA_ONEDNN
bool cpu::onednn_multiply(const Product& /*product*/) { return false; }
bool cpu::onednn_convolve(const Convolution& /*conv*/) { return false; }
#endif

}  // namespace koila
