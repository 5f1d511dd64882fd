// The kernels whose source is an instance of a template in cuda/device.

#include "runtime/kernels/cuda/gpu_backend.h"

#include <c10/core/Allocator.h>
#include <c10/core/ScalarType.h>

#include <array>

#include "runtime/kernels/cuda/grid_arguments.h"
#include "runtime/kernels/cuda/map_arguments.h"
#include "runtime/kernels/tensor_types.h"

namespace koila::gpu {
namespace {

constexpr auto kGridNames =
    std::to_array({"Gather", "Blend", "Spread", "ScatterAdd", "MaxPool", "AveragePool", "Unfold",
                   "Fold", "Uniform", "MergeTopk"});
static_assert(kGridNames.size() == std::variant_size_v<GridKernel>);

template <class T>
std::string name_of_type() {
  return std::string(type_name(dtype_of(c10::CppTypeToScalarType<T>::value)));
}

}  // namespace

template <class Arguments>
void GpuBackend::start_instance(const char* name, const std::string& type,
                                const Arguments& arguments, unsigned blocks,
                                unsigned threads) const {
  const auto source = [&] {
    return KernelSource{
        name, concat("using Kernel = ", type,
                     ";\nstatic_assert(sizeof(Kernel::Arguments) == ", sizeof(Arguments), ");\n")};
  };
  start(type, source, {.blocks = blocks, .threads = threads, .arguments = &arguments});
}

Scratch GpuBackend::allocate(std::int64_t bytes) const {
  const auto block =
      std::make_shared<c10::DataPtr>(c10::GetAllocator(device_.type())->allocate(bytes));
  return {block, block->get()};
}

void GpuBackend::launch(const GridKernel& kernel, const Grid& grid) const {
  const char* name = kGridNames.at(kernel.index());
  const std::int64_t items = grid.outer * grid.along * grid.inner;
  const auto threads = static_cast<unsigned>(std::min<std::int64_t>(items, kThreads));
  std::visit(
      [&]<class Work>(const Work& work) {
        work.with_types([&]<class... Types>(Types...) {
          const std::string type =
              ((std::string("Items<") + name) + ... + (", " + name_of_type<Types>())) + ">";
          start_instance(name, type, GridArguments<Work>{work, grid, fault_record()},
                         blocks_for(items, threads), threads);
        });
      },
      kernel);
}

void GpuBackend::softmax(const Softmax& work) const {
  const std::int64_t warps =
      std::clamp<std::int64_t>(work.length / (8 * kWarp), 1, kThreads / kWarp);
  start_instance("softmax", concat("SoftmaxRows<", type_name(work.dtype), ">"), work,
                 blocks_for(work.rows.count, 1), static_cast<unsigned>(warps * kWarp));
}

void GpuBackend::topk(const Topk& work) const {
  start_instance("topk", concat("TopkRows<", type_name(work.dtype), ">"), work,
                 blocks_for(work.rows.count, 1), kWarp);
}

}  // namespace koila::gpu
