#include "tests/gpu_source/host_program.h"

#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>

#include "runtime/support/digest.h"
#include "tests/gpu_source/blocks.h"

namespace koila::testing {
namespace {

namespace fs = std::filesystem;

std::string text_of(const fs::path& path) { return concat(std::ifstream(path).rdbuf()); }

void run_command(std::vector<std::string> words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  int status = 0;
  require(posix_spawn(&child, pointers[0], nullptr, nullptr, pointers.data(), environ) == 0 &&
              waitpid(child, &status, 0) == child && status == 0,
          words[0], " failed on ", words.back());
}

fs::path built_library(const std::string& program, const fs::path& folder) {
  const fs::path shim = fs::path(KOILA_SHIM_FOLDER) / "shim.h";
  // A wide access that is not aligned traps, as it does on a GPU.
  std::vector<std::string> command{"-std=c++20",
                                   "-nostdinc++",
                                   "-w",
                                   "-shared",
                                   "-fPIC",
                                   "-fvisibility=hidden",
                                   "-fno-exceptions",
                                   "-fno-asynchronous-unwind-tables",
                                   "-fsanitize=alignment",
                                   "-fsanitize-undefined-trap-on-error"};
  // It has no path, so that other clones find the library too.
  std::string key =
      __VERSION__ + program + text_of(shim) + text_of(shim.parent_path() / "launch_state.h");
  for (const std::string& word : command) key += word;
  fs::path library = folder / concat(std::hex, digest(key), ".so");
  if (fs::exists(library)) return library;

  fs::create_directories(folder);
  const std::string source = concat(library.string(), ".", getpid(), ".cpp");
  std::ofstream(source) << program;
  command.insert(command.begin(), KOILA_HOST_COMPILER);
  command.insert(command.end(), {"-include", shim, "-o", source + ".so", source});
  run_command(command);
  fs::rename(source + ".so", library);
  fs::remove(source);
  return library;
}

}  // namespace

std::vector<gpu::LoadedKernel> compile_for_host(std::span<const gpu::KernelSource> kernels,
                                                const fs::path& folder) {
  const fs::path path = built_library(gpu::program_of(kernels), folder);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  require(library != nullptr, "cannot load ", path);
  auto* state = static_cast<LaunchState*>(dlsym(library, "koila_launch_state"));
  std::vector<gpu::LoadedKernel> loaded;
  for (const gpu::KernelSource& kernel : kernels) {
    const auto entry = reinterpret_cast<void (*)(const void*)>(
        dlsym(library, gpu::entry_name(kernel, loaded.size()).c_str()));
    loaded.emplace_back([=](const gpu::Launch& launch) { run_blocks(entry, *state, launch); });
  }
  return loaded;
}

}  // namespace koila::testing
