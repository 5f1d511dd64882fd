// Spreads a pass of map over the device. Where the totals are too few to fill it, several blocks
// share each one, and a second pass merges their parts in order.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "runtime/cost/scratch_limits.h"
#include "runtime/kernels/cuda/gpu_backend.h"
#include "runtime/kernels/cuda/map_source.h"
#include "runtime/kernels/element.h"

namespace koila::gpu {
namespace {

constexpr std::int64_t kBlocksToFill = 1024;
/// Folding costs about as much as a few packs, so each thread should have as many.
constexpr std::int64_t kPacksPerThread = 4;

/// The pass's operands, and the parts of shared totals.
using Strides = std::array<std::int64_t, kMaxOperands + 1>;

struct PackLoop {
  std::int64_t size = 1;
  Strides strides{};
};

/// The pass's loops, with the innermost counted in packs.
struct Traversal {
  c10::SmallVector<PackLoop, 4> kept;
  c10::SmallVector<PackLoop, 4> reduced;
  std::int64_t kept_packs = 1;
  std::int64_t reduced_packs = 1;
  std::int64_t totals = 1;
  std::int64_t elements = 1;
  std::int64_t spacing = 0;
  Strides lane_strides{};
};

bool has_aligned_packs(const MapPass& pass, const MapForm& form) {
  bool aligned = pass.loops[0].size % form.lanes == 0;
  for (std::size_t i = 0; aligned && i < pass.operands.size(); ++i) {
    if (form.accesses[i] != Access::dense) continue;
    const auto& [data, dtype] = pass.operands[i];
    aligned = std::bit_cast<std::intptr_t>(data) % (form.lanes * element_bytes(dtype)) == 0 &&
              std::all_of(pass.loops.begin() + 1, pass.loops.end(),
                          [&](const Loop& loop) { return loop.strides[i] % form.lanes == 0; });
  }
  return aligned;
}

Traversal traversal_of(const MapPass& pass, const MapForm& form) {
  Traversal walk;
  for (const Loop& loop : pass.loops) {
    const bool reduced = is_reduced(pass, loop);
    PackLoop packs{.size = loop.size};
    std::ranges::copy(loop.strides, packs.strides.begin());
    packs.strides[pass.operands.size()] = reduced ? 0 : walk.totals;
    if (&loop == &pass.loops[0]) {
      packs.size = (loop.size + form.lanes - 1) / form.lanes;
      walk.spacing = has_aligned_packs(pass, form) ? 0 : packs.size;
      for (std::size_t i = 0; i <= pass.operands.size(); ++i) {
        walk.lane_strides[i] = packs.strides[i] * std::max<std::int64_t>(walk.spacing, 1);
        packs.strides[i] *= walk.spacing == 0 ? form.lanes : 1;
      }
    }
    (reduced ? walk.reduced : walk.kept).push_back(packs);
    (reduced ? walk.reduced_packs : walk.kept_packs) *= packs.size;
    walk.totals *= reduced ? 1 : loop.size;
    walk.elements *= loop.size;
  }
  return walk;
}

/// A block is `breadth` kept packs by `depth` reduced ones, and `shares` blocks have each total.
struct Spread {
  unsigned breadth = 1;
  unsigned depth = 1;
  unsigned shares = 1;
};

unsigned threads_for(std::int64_t packs, unsigned most) {
  return std::bit_ceil(static_cast<unsigned>(std::clamp<std::int64_t>(packs, 1, most)));
}

Spread spread_of(const Traversal& walk, bool across, bool may_share) {
  // A warp lies along the innermost loop, so that its accesses coalesce. Only a merge, which reads
  // little and has no other way to more blocks, gives that up.
  Spread spread{.depth = across ? threads_for(walk.reduced_packs, kWarp) : 1};
  const unsigned deepest =
      across ? kThreads : kThreads / threads_for(walk.kept_packs, may_share ? kWarp : 2);
  const auto blocks = [&] { return blocks_for(walk.kept_packs, kThreads / spread.depth); };
  while (spread.depth < deepest && blocks() < 2 * kBlocksToFill &&
         walk.reduced_packs >= 2 * spread.depth * kPacksPerThread) {
    spread.depth *= 2;
  }
  spread.breadth = threads_for(walk.kept_packs, kThreads / spread.depth);
  if (may_share) {
    const std::int64_t room = std::min(walk.elements / kCudaElementsPerPartial, kCudaPartials);
    spread.shares = static_cast<unsigned>(std::max<std::int64_t>(
        1, std::min({kBlocksToFill / blocks(), room / walk.totals,
                     walk.reduced_packs / (spread.depth * kPacksPerThread)})));
  }
  return spread;
}

Divisor divisor_of(std::uint64_t size) {
  if (size >= std::uint64_t{1} << 31U)
    return {.size = size};  // the kernel has 64 bits, and divides
  const auto shift = static_cast<std::uint64_t>(std::bit_width(size - 1));
  return {.size = size,
          .multiplier = ((((std::uint64_t{1} << shift) - size) << 32U) / size) + 1,
          .shift = shift};
}

/// The fields of a MapArguments.
class ArgumentWriter {
 public:
  ArgumentWriter(const MapPass& pass, const Traversal& walk, const MapGeometry& geometry,
                 void* parts)
      : operands_(pass.operands.size() + 1) {
    add(geometry);
    for (const MapOperand& operand : pass.operands) add(operand.data);
    add(parts);
    add_strides(walk.lane_strides);
    for (const MapStep& step : pass.steps) {
      if (step.kind != MapStep::Kind::constant) continue;
      visit_compute(pass.compute,
                    [&]<class T>(T) { add(value_of<T>(pass.constants[step.index])); });
    }
    add(0);
    add_walk(walk.kept, walk.kept_packs);
    add_walk(walk.reduced, walk.reduced_packs);
    add_axes(walk.kept);
    add_axes(walk.reduced);
  }

  [[nodiscard]] const void* data() const { return words_.data(); }

 private:
  using Loops = std::span<const PackLoop>;
  using Largest = MapArguments<kMaxOperands + 1, kMaxMapRegisters>;
  static_assert(sizeof(Largest) <= 4096, "CUDA's limit");

  template <class Field>
  void add(const Field& field) {
    std::memcpy(&words_[used_], static_cast<const void*>(&field), sizeof(Field));
    used_ += (sizeof(Field) + 7) / 8;
  }
  void add_strides(const Strides& strides) {
    for (std::size_t i = 0; i < operands_; ++i) add(strides[i]);
  }
  void add_walk(Loops loops, std::int64_t count) {
    add(count);
    add(axes_);
    axes_ += loops.empty() ? 0 : loops.size() - 1;
    add(axes_);
    add_strides(loops.empty() ? Strides{} : loops.back().strides);
  }
  void add_axes(Loops loops) {
    for (std::size_t i = 0; i + 1 < loops.size(); ++i) {
      add(divisor_of(loops[i].size));
      add_strides(loops[i].strides);
    }
  }

  std::size_t operands_;
  std::array<std::uint64_t, sizeof(Largest) / 8> words_{};
  std::size_t used_ = 0;
  std::uint64_t axes_ = 0;
};

/// The pass that reduces `parts`, which are [reduction, share, total], into the outputs.
MapPass merging(const MapPass& pass, void* parts, std::int64_t shares, std::int64_t totals) {
  MapPass merge{.compute = pass.compute == DType::i64 ? DType::i64 : DType::f64};
  const std::size_t count = pass.reductions.size();
  for (std::size_t r = 0; r < count; ++r) {
    MapReduction& reduction = merge.reductions.emplace_back(pass.reductions[r]);
    merge.operands.push_back(pass.operands[reduction.operand]);
    merge.operands.push_back({advance(parts, merge.compute, r * shares * totals), merge.compute});
    const auto number = static_cast<std::uint8_t>(2 * r);  // of the output, and of the load
    reduction.operand = number;
    merge.steps.push_back(
        {.kind = MapStep::Kind::load, .index = static_cast<std::uint8_t>(number + 1)});
    merge.steps.push_back(
        {.kind = MapStep::Kind::reduce, .sources = {number}, .slot = static_cast<std::uint8_t>(r)});
  }
  std::int64_t stride = 1;
  const auto add_loop = [&](const Loop& like) {
    Loop& loop = merge.loops.emplace_back(Loop{.size = like.size});
    for (std::size_t r = 0; r < count; ++r) {
      loop.strides[2 * r] = like.strides[pass.reductions[r].operand];
      loop.strides[(2 * r) + 1] = stride;
    }
    stride *= like.size;
  };
  for (const Loop& loop : pass.loops) {
    if (!is_reduced(pass, loop)) add_loop(loop);
  }
  add_loop({.size = shares});
  return merge;
}

}  // namespace

void GpuBackend::run_pass(const MapPass& pass, bool may_share) const {
  const MapForm form = form_of(pass);
  const Traversal walk = traversal_of(pass, form);
  const Spread spread = spread_of(walk, form.across, may_share);
  const Scratch parts =
      spread.shares == 1 ? nullptr
                         : allocate(8 * std::ssize(pass.reductions) * spread.shares * walk.totals);
  const MapGeometry geometry{.width = static_cast<std::uint64_t>(pass.loops[0].size),
                             .spacing = static_cast<std::uint64_t>(walk.spacing),
                             .depth = spread.depth,
                             .totals = static_cast<std::uint64_t>(walk.totals),
                             .divisor = pass.reductions.empty() ? 1 : pass.reductions[0].divisor,
                             .fault = fault_record()};
  const ArgumentWriter arguments(pass, walk, geometry, parts.get());
  start(source_key(pass, form), [&] { return map_source(pass, form); },
        {.blocks = blocks_for(walk.kept_packs, spread.breadth),
         .shares = spread.shares,
         .threads = spread.breadth * spread.depth,
         .arguments = arguments.data()});
  if (spread.shares > 1) {
    run_pass(merging(pass, parts.get(), spread.shares, walk.totals), /*may_share=*/false);
  }
}

void GpuBackend::map(const MapPass& pass) const {
  if (!pass.loops.empty()) {
    run_pass(pass, /*may_share=*/true);
    return;
  }
  // As a dense row of one, a single element has the same kernel as many.
  MapPass row = pass;
  row.loops.emplace_back().strides.fill(1);
  run_pass(row, /*may_share=*/false);
}

}  // namespace koila::gpu
