// NVRTC's functions, passed on to the NVRTC that LibTorch uses. That is libnvrtc.so.12 for some
// builds of one torch and libnvrtc.so.13 for others, so neither can be linked.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>

#include "runtime/support/fail.h"

namespace {

/// It lies beside CUDA's runtime, but for PyPI's CUDA 12, which has a folder for each.
void* open_nvrtc() {
  int version = 0;
  cudaRuntimeGetVersion(&version);
  const std::string name = koila::concat("libnvrtc.so.", version / 1000);
  Dl_info runtime{};
  dladdr(reinterpret_cast<void*>(&cudaRuntimeGetVersion), &runtime);
  const auto folder = std::filesystem::path(runtime.dli_fname).parent_path();
  for (const auto& place : {folder, folder / "../../cuda_nvrtc/lib", std::filesystem::path()}) {
    if (void* library = dlopen((place / name).c_str(), RTLD_NOW)) return library;
  }
  return nullptr;
}

void* nvrtc_symbol(const char* name) {
  static void* const kLibrary = open_nvrtc();
  void* found = kLibrary == nullptr ? nullptr : dlsym(kLibrary, name);
  if (found == nullptr) koila::fail("cannot find ", name, " in the NVRTC of this torch");
  return found;
}

}  // namespace

// Hidden, so that no other library finds these in NVRTC's place.
#define KOILA_FORWARD(function, parameters, ...)                                          \
  asm(".hidden " #function);                                                              \
  auto function parameters->decltype(function(__VA_ARGS__)) {                             \
    return reinterpret_cast<decltype(&(function))>(nvrtc_symbol(#function))(__VA_ARGS__); \
  }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
// clang-format off
KOILA_FORWARD(nvrtcGetErrorString, (nvrtcResult status), status)
KOILA_FORWARD(nvrtcVersion, (int* major, int* minor), major, minor)
KOILA_FORWARD(nvrtcGetNumSupportedArchs, (int* count), count)
KOILA_FORWARD(nvrtcGetSupportedArchs, (int* known), known)
KOILA_FORWARD(nvrtcCreateProgram,
              (nvrtcProgram* program, const char* source, const char* name, int count,
               const char* const* headers, const char* const* names),
              program, source, name, count, headers, names)
KOILA_FORWARD(nvrtcDestroyProgram, (nvrtcProgram* program), program)
KOILA_FORWARD(nvrtcCompileProgram, (nvrtcProgram program, int count, const char* const* options),
              program, count, options)
KOILA_FORWARD(nvrtcGetProgramLogSize, (nvrtcProgram program, size_t* size), program, size)
KOILA_FORWARD(nvrtcGetProgramLog, (nvrtcProgram program, char* text), program, text)
KOILA_FORWARD(nvrtcGetCUBINSize, (nvrtcProgram program, size_t* size), program, size)
KOILA_FORWARD(nvrtcGetCUBIN, (nvrtcProgram program, char* text), program, text)
KOILA_FORWARD(nvrtcGetPTXSize, (nvrtcProgram program, size_t* size), program, size)
KOILA_FORWARD(nvrtcGetPTX, (nvrtcProgram program, char* text), program, text)
// clang-format on
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
