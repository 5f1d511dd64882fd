#include "tools/driver/doctor/doctor.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <c10/util/ScopeExit.h>
#include <gnu/libc-version.h>
#include <sys/utsname.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/version.h>

#include <cstdlib>
#include <iomanip>
#include <iostream>

#include "koila/compiler.h"
#include "runtime/api/process.h"
#include "runtime/api/run_plan.h"
#include "runtime/kernels/backend.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/plan/machine.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "tools/driver/verify/difference.h"

namespace koila {
namespace {

constexpr std::int64_t kSampleBatch = 96;
constexpr std::int64_t kSampleChunk = 20;  // so the last chunk is short
constexpr double kSampleTolerance = 1e-3;

/// One of each kind of kernel. BatchNorm makes the chunks depend on each other.
constexpr const char* kSampleSource = R"(
def forward(self, image: Tensor) -> Tensor:
    x = torch.conv2d(image, self.filters, None, [1, 1], [1, 1])
    x = torch.batch_norm(x, self.scale, None, None, None, True, 0.1, 1e-5, False)
    x = torch.gelu(x).flatten(2).transpose(1, 2)
    x = torch.layer_norm(x, [32], None, None).unsqueeze(1)
    x = torch.scaled_dot_product_attention(torch.matmul(x, self.query), x, x)
    return torch.matmul(x.mean([1, 2]), self.head)
)";

torch::jit::Module sample_model() {
  torch::jit::Module model("Sample");
  const NamedShapes shapes{
      {"filters", {32, 3, 3, 3}}, {"scale", {32}}, {"query", {32, 32}}, {"head", {32, 10}}};
  for (const auto& [name, shape] : shapes)
    model.register_parameter(name, at::randn(shape).div(4).requires_grad_(), /*is_buffer=*/false);
  model.register_attribute("training", c10::BoolType::get(), true);
  model.define(kSampleSource);
  return model;
}

NamedTensors step_in_aten(torch::jit::Module& model, const NamedTensors& batch) {
  const at::Tensor loss =
      at::cross_entropy_loss(model.forward({batch.at("image")}).toTensor(), batch.at("target"));
  loss.backward();
  NamedTensors results{{"loss", loss.detach()}};
  for (const auto& each : model.named_parameters())
    results["grad/" + each.name] = each.value.grad();
  return results;
}

template <class... Parts>
void print_line(const std::string& name, const Parts&... parts) {
  std::cout << std::left << std::setw(10) << name << concat(parts...) << '\n' << std::flush;
}

/// Throws Error unless the step agrees with ATen's on the CPU.
void check_step(const std::string& device, const std::filesystem::path& folder,
                const NamedTensors& batch, const NamedTensors& expected) {
  compile_model(folder / "model.pt", folder / "plan.json",
                {.device = device,
                 .example = folder / "batch",
                 .loss = "cross-entropy",
                 .chunk = kSampleChunk,
                 .with_eval = false});
  Runner runner(folder / "plan.json");
  RunReport run = run_step(runner, batch);
  for (auto& [name, tensor] : run.tensors) tensor = tensor.cpu();
  const Difference worst = differences(run.tensors, expected).at(0);
  if (worst.error > kSampleTolerance)
    fail("'", worst.name, "' differs from ATen's by ", worst.error);
  print_line("", "a step in ", run.chunks, " chunks agrees with ATen within ", std::setprecision(1),
             worst.error);
}

void print_device(const std::string& name) {
  const MemoryBudget automatic("auto", name);
  const c10::Device device(name);
  const Machine machine = this_machine(/*cuda=*/false);
  const std::string kind =
      device.is_cuda() ? concat("sm_", KOILA_CUDA_IMPORT(compute_capability)(device.index()))
                       : concat(machine.threads, " threads, ", at::get_cpu_capability(),
                                has_onednn() && !machine.portable ? ", oneDNN" : "");
  print_line(name, kind);
  print_line("", "auto is ", format_bytes(automatic.bytes()), ": ", automatic.origin());
}

/// False, after a line that says why, if it threw.
bool attempt(const std::string& name, const std::function<void()>& check) {
  try {
    check();
    return true;
  } catch (const c10::Error& error) {
    print_line(name, "FAILED: ", error.what_without_backtrace());
  } catch (const std::exception& error) {
    print_line(name, "FAILED: ", error.what());
  }
  return false;
}

}  // namespace

void run_doctor(const char* version) {
  set_up_process(/*tf32=*/false);
  utsname system{};
  uname(&system);
  print_line("Koila", version, ", for LibTorch ", TORCH_VERSION_MAJOR, ".", TORCH_VERSION_MINOR);
  print_line("system", system.sysname, " ", system.release, ", glibc ", gnu_get_libc_version());
  std::vector<std::string> devices{"cpu"};
  bool healthy = attempt("CUDA", [&] {
    if (const std::string& problem = cuda_library_problem(); !problem.empty()) {
      // Only a build for the CPU, of Koila or of torch, lacks one of these two.
      if (!problem.starts_with("libkoila_cuda.so: ") && !problem.starts_with("libtorch_cuda.so: "))
        fail(problem);
      print_line("CUDA", "not in use: ", problem);
      return;
    }
    const auto count = at::getNumGPUs();
    print_line("CUDA", KOILA_CUDA_IMPORT(cuda_versions)(), ", ", count, " GPUs");
    for (std::size_t i = 0; i < count; ++i) devices.push_back(concat("cuda:", i));
  });

  std::string folder = std::filesystem::temp_directory_path() / "koila-doctor-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) fail("cannot make the folder ", folder);
  const auto remove = c10::make_scope_exit([&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  });
  at::manual_seed(0);
  torch::jit::Module model = sample_model();
  model.save(folder + "/model.pt");
  const NamedTensors batch{{"image", at::randn({kSampleBatch, 3, 8, 8})},
                           {"target", at::randint(10, {kSampleBatch}, at::kLong)}};
  AtomicFile example(folder + "/batch");
  write_tensors(example, {batch});
  example.commit();
  const NamedTensors expected = step_in_aten(model, batch);

  for (const std::string& device : devices) {
    healthy &= attempt(device, [&] {
      print_device(device);
      check_step(device, folder, batch, expected);
    });
  }
  if (!healthy) fail("some checks failed. Please put all of this output in a bug report");
}

}  // namespace koila
