#include "tools/driver/compile/gpu_probe.h"

#include <dlfcn.h>

#include <cstddef>

#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Calls a function of the driver's API, all of which return 0 for success.
template <class... Arguments>
bool call(void* driver, const char* name, Arguments... arguments) {
  auto* function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  return function != nullptr && function(arguments...) == 0;
}

}  // namespace

std::optional<FreeMemory> free_gpu_memory(int number) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  int device = 0;
  void* context = nullptr;
  if (driver == nullptr || !call(driver, "cuInit", 0U) ||
      !call(driver, "cuDeviceGet", &device, number) ||
      !call(driver, "cuDevicePrimaryCtxRetain", &context, device)) {
    return std::nullopt;
  }
  std::size_t free = 0;
  std::size_t total = 0;
  bool known = call(driver, "cuCtxPushCurrent_v2", context);
  if (known) {
    known = call(driver, "cuMemGetInfo_v2", &free, &total);
    call(driver, "cuCtxPopCurrent_v2", &context);
  }
  call(driver, "cuDevicePrimaryCtxRelease_v2", device);
  if (!known) return std::nullopt;
  return FreeMemory{static_cast<std::int64_t>(free), concat("GPU ", number)};
}

}  // namespace koila
