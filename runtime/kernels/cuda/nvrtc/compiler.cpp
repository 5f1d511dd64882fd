#include "runtime/kernels/cuda/nvrtc/compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/io/atomic_file.h"
#include "runtime/io/cache_folder.h"
#include "runtime/io/input_file.h"
#include "runtime/support/digest.h"
#include "runtime/support/fail.h"

namespace koila::gpu {
namespace {

namespace fs = std::filesystem;

/// Each step of a program rounds, as in PyTorch. Fused with a product, x * s - max(x * s) would not
/// be 0 at the maximum.
constexpr std::array kOptions{"--std=c++20", "--device-as-default-execution-space", "--fmad=false"};
constexpr int kOldestCapability = 75;
constexpr std::int64_t kLargestEntry = std::int64_t{1} << 28U;

void check(nvrtcResult status) {
  if (status != NVRTC_SUCCESS) fail("NVRTC failed: ", nvrtcGetErrorString(status));
}

/// The newest that NVRTC knows and the GPU runs.
int target_for(int capability) {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);  // in rising order
  check(nvrtcGetSupportedArchs(known.data()));
  const auto newer = std::ranges::upper_bound(known, capability);
  if (capability < kOldestCapability || newer == known.begin()) {
    fail("this GPU is sm_", capability, ", and Koila needs sm_",
         std::max(kOldestCapability, known.at(0)), " or later. Use another GPU, or the CPU");
  }
  return *(newer - 1);
}

template <class GetSize, class Get>
std::string text_of(nvrtcProgram program, GetSize get_size, Get get) {
  std::size_t size = 0;
  check(get_size(program, &size));
  std::string text(size, '\0');
  check(get(program, text.data()));
  return text;
}

/// An entry is the digest of all that follows, the key, and the compiled code.
std::string entry_of(const std::string& key, std::string_view code) {
  const std::string rest = key + std::string(code);
  return concat(digest(rest), "\n", rest);
}

std::optional<std::string> read_entry(const fs::path& path, const std::string& key) try {
  const InputFile file(path);
  std::string entry(std::min(file.size(), kLargestEntry), '\0');
  file.read(0, std::as_writable_bytes(std::span(entry)));
  std::string code = entry.substr(std::min(entry.find('\n') + 1 + key.size(), entry.size()));
  return entry == entry_of(key, code) ? std::optional(std::move(code)) : std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

void write_entry(const fs::path& path, const std::string& entry) try {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  AtomicFile file(path);
  file.write(entry);
  file.commit();
} catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next process compiles it again
}

}  // namespace

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  return concat(major, ".", minor);
}

std::string compile(const std::string& program, int capability) {
  const int target = target_for(capability);
  const std::string architecture =
      concat("--gpu-architecture=", target == capability ? "sm_" : "compute_", target);
  std::vector<const char*> options(kOptions.begin(), kOptions.end());
  options.push_back(architecture.c_str());

  nvrtcProgram handle = nullptr;
  check(nvrtcCreateProgram(&handle, program.c_str(), "koila.cu", 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&handle,
                                                                            nvrtcDestroyProgram);
  if (nvrtcCompileProgram(handle, static_cast<int>(options.size()), options.data()) !=
      NVRTC_SUCCESS) {
    fail("NVRTC ", nvrtc_version(), " cannot compile a kernel for sm_", capability, ":\n",
         text_of(handle, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  }
  return target == capability ? text_of(handle, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                              : text_of(handle, nvrtcGetPTXSize, nvrtcGetPTX);
}

std::string compile_cached(const std::string& program, int capability, const fs::path& folder) {
  if (folder.empty()) return compile(program, capability);
  std::string key = concat("NVRTC ", nvrtc_version(), " sm_", capability);
  for (const char* option : kOptions) key += concat(" ", option);
  key += concat(" source ", program.size(), " ", digest(program), "\n");
  const fs::path path = folder / concat(std::hex, digest(key), ".kernel");
  if (auto code = read_entry(path, key)) return *std::move(code);
  std::string code = compile(program, capability);
  write_entry(path, entry_of(key, code));
  return code;
}

fs::path kernel_cache_folder() { return cache_folder("kernels"); }

}  // namespace koila::gpu
