#include "tests/gpu_source/emulator.h"

#include <atomic>
#include <fstream>
#include <future>
#include <utility>

#include "runtime/io/atomic_file.h"
#include "runtime/kernels/cuda/nvrtc/compiler.h"
#include "runtime/plan/machine.h"
#include "runtime/support/digest.h"
#include "tests/gpu_source/host_program.h"

namespace koila::testing {
namespace {

/// A kernel's text chooses its batch, so a few new kernels leave most batches in the cache.
constexpr std::size_t kBatches = 128;

const Backend& cpu() { return cpu_backend(/*fast=*/false); }

/// ATen's CPU kernels take other scratch than cuDNN, and a budget counts only its own thread's.
template <class Work>
auto outside_budget(const Work& work) {
  return std::async(std::launch::async, work).get();
}

std::int64_t gpu_bound(const MapPass& pass) {
  Shape shape;
  for (const Loop& loop : pass.loops) shape.emplace_back(loop.size);
  Bindings bindings;
  koila::bind(bindings, {.cuda = true});
  return map_scratch(shape, std::vector<Shape>(pass.reductions.size())).evaluate(bindings);
}

}  // namespace

Emulator::Emulator(std::filesystem::path cache)
    : GpuBackend(c10::kCPU),
      cache_(std::move(cache)),
      list_(cache_ / concat(std::hex, digest(gpu::prelude()), ".list")) {
  std::ifstream list(list_);
  for (gpu::KernelSource source;
       std::getline(list, source.name, '\0') && std::getline(list, source.text, '\0');) {
    kernels_.try_emplace(source.text, source);
  }
  compile_all();
}

void Emulator::compile(const std::vector<Kernel*>& batch) const {
  std::vector<gpu::KernelSource> sources;
  sources.reserve(batch.size());
  for (const Kernel* kernel : batch) sources.push_back(kernel->source);
  for (const int capability : {75, 90}) {
    const std::string cubin = gpu::compile_cached(gpu::program_of(sources), capability, cache_);
    for (std::size_t i = 0; i < sources.size(); ++i) {
      const std::string section = ".text." + gpu::entry_name(sources[i], i) + '\0';
      require(cubin.find(section) != std::string::npos, "no cubin for\n", sources[i].text);
    }
  }
  const std::vector<gpu::LoadedKernel> loaded = compile_for_host(sources, cache_);
  for (std::size_t i = 0; i < batch.size(); ++i) batch[i]->run = loaded[i];
}

void Emulator::stop_collecting() {
  collecting_ = may_collect_ = false;
  std::erase_if(kernels_, [](const auto& one) { return !one.second.loaded; });
  for (auto& [text, kernel] : kernels_) kernel.launches = 0;
  compile_all();
  AtomicFile list(list_);
  for (const auto& [text, kernel] : kernels_) list.write(kernel.source.name + '\0' + text + '\0');
  list.commit();
}

bool Emulator::only_collected() const {
  return std::exchange(collecting_, may_collect_ && lacked_one_);
}

void Emulator::compile_all() {
  std::vector<std::vector<Kernel*>> batches(kBatches);
  for (auto& [text, kernel] : kernels_) batches[digest(text) % kBatches].push_back(&kernel);
  std::erase_if(batches, [](const auto& batch) { return batch.empty(); });
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> workers(this_machine(/*cuda=*/false).threads);
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (std::size_t mine = next++; mine < batches.size(); mine = next++) compile(batches[mine]);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

gpu::LoadedKernel Emulator::load(const gpu::KernelSource& source) const {
  Kernel& kernel = kernels_.try_emplace(source.text, source).first->second;
  kernel.loaded = true;
  lacked_one_ |= !kernel.run;
  return [this, &kernel](const gpu::Launch& launch) {
    if (collecting_) return;
    if (!kernel.run) compile({&kernel});
    kernel.run(launch);
    ++kernel.launches;
    raise_fault(std::exchange(fault_, {}));
  };
}

std::size_t Emulator::kernels_run() const {
  return std::ranges::count_if(kernels_, [](const auto& one) { return one.second.launches > 0; });
}

std::int64_t Emulator::launches() const {
  std::int64_t count = 0;
  for (const auto& [text, kernel] : kernels_) count += kernel.launches;
  return count;
}

/// The plans are for the CPU, so this is not in their budget, and map() holds it to a GPU's bound.
Scratch Emulator::allocate(std::int64_t bytes) const {
  allocated_ += bytes;
  const auto block = std::make_shared<std::vector<std::uint8_t>>(bytes, 0xff);  // NaN
  return {block, block->data()};
}

void Emulator::map(const MapPass& pass) const {
  allocated_ = 0;
  GpuBackend::map(pass);
  require(allocated_ == 0 || allocated_ <= gpu_bound(pass), "map took more scratch than its bound");
  if (only_collected()) cpu().map(pass);
}

void Emulator::launch(const GridKernel& kernel, const Grid& grid) const {
  GpuBackend::launch(kernel, grid);
  if (only_collected()) cpu().launch(kernel, grid);
}

void Emulator::softmax(const Softmax& work) const {
  GpuBackend::softmax(work);
  if (only_collected()) cpu().softmax(work);
}

void Emulator::topk(const Topk& work) const {
  GpuBackend::topk(work);
  if (only_collected()) cpu().topk(work);
}

void Emulator::multiply(const Product& product) const {
  outside_budget([&] { GpuBackend::multiply(product); });
}

bool Emulator::convolve(const Convolution& convolution) const {
  return outside_budget([&] { return GpuBackend::convolve(convolution); });
}

}  // namespace koila::testing
