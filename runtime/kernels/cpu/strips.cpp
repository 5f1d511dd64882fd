// Runs the grid kernels, a strip at a time.

#include <algorithm>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/pieces.h"
#include "runtime/kernels/cpu/vectorised.h"

namespace koila::cpu {
namespace {

constexpr int kLanes = 256;

std::int64_t strips_across(const Grid& grid) { return pieces(grid.inner, kLanes); }

/// A task is one strip, or all the strips that may collide.
template <class Kernel, class... Types>
void run_tasks(const Kernel& shared, const Grid& grid, std::int64_t begin, std::int64_t end) {
  const Kernel kernel = shared;  // no store can alias a local copy, so its fields stay in registers
  const std::int64_t across = strips_across(grid);
  const std::int64_t run = grid.collides ? grid.along : 1;
  Fault fault;
  Strip strip{.outer = begin / across * run / grid.along,
              .along = begin / across * run % grid.along,
              .first = begin % across * kLanes,
              .fault = &fault};
  for (std::int64_t task = begin; task < end; ++task) {
    strip.count = static_cast<int>(std::min<std::int64_t>(kLanes, grid.inner - strip.first));
    for (Strip next = strip; next.along < strip.along + run; ++next.along) {
      kernel.template run<kLanes, Types...>(next);
    }
    strip.first += kLanes;
    if (strip.first >= grid.inner) {
      strip.first = 0;
      strip.along += run;
      if (strip.along == grid.along) {
        strip.along = 0;
        ++strip.outer;
      }
    }
  }
  raise_fault(fault);
}

template <class Kernel>
void launch_kernel(const Kernel& kernel, const Grid& grid) {
  constexpr bool kHasLanes = !std::is_same_v<Kernel, MergeTopk> &&
                             !std::is_same_v<Kernel, ScatterAdd> &&
                             !std::is_same_v<Kernel, Unfold> && !std::is_same_v<Kernel, Fold>;
  kernel.with_types([&]<class... Types>(Types...) {
    const auto run = vectorised<run_tasks<Kernel, Types...>,
                                kHasLanes && (std::is_same_v<Types, float> && ...)>();
    share_out(grid.outer * (grid.collides ? 1 : grid.along) * strips_across(grid),
              threads_for(2 * grid.outer * grid.along * grid.inner * grid.cost),
              [&](int, std::int64_t begin, std::int64_t end) { run(kernel, grid, begin, end); });
  });
}

}  // namespace

void launch(const GridKernel& kernel, const Grid& grid) {
  std::visit([&](const auto& chosen) { launch_kernel(chosen, grid); }, kernel);
}

}  // namespace koila::cpu
