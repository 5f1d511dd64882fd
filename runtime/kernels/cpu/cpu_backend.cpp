#include <cstdlib>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"

namespace koila {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(bool fast) : fast_(fast) {}

  [[nodiscard]] Scratch allocate(std::int64_t bytes) const override { return cpu::allocate(bytes); }
  void map(const MapPass& pass) const override { cpu::map(pass); }
  void launch(const GridKernel& kernel, const Grid& grid) const override {
    cpu::launch(kernel, grid);
  }
  void softmax(const Softmax& work) const override { cpu::softmax(work); }
  void topk(const Topk& work) const override { cpu::topk(work); }
  void multiply(const Product& product) const override { cpu::multiply(product, fast_); }
  [[nodiscard]] bool convolve(const Convolution& convolution) const override {
    return fast_ && !is_pointwise(convolution.window) &&
           ((has_onednn() && cpu::onednn_convolve(convolution)) ||
            cpu::float_convolve(convolution));
  }

 private:
  bool fast_;
};

}  // namespace

const Backend& cpu_backend(bool fast) {
  static const CpuBackend kFast(true);
  static const CpuBackend kPortable(false);
  return fast ? kFast : kPortable;
}

#ifdef KOILA_ONEDNN
bool has_onednn() {
  static const bool kHas =
      std::getenv("KOILA_NO_ONEDNN") == nullptr;  // NOLINT(concurrency-mt-unsafe)
  return kHas;
}
#else
bool has_onednn() { return false; }
bool cpu::onednn_multiply(const Product& /*product*/) { return false; }
bool cpu::onednn_convolve(const Convolution& /*conv*/) { return false; }
#endif

}  // namespace koila
