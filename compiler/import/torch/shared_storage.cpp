#include "compiler/import/torch/shared_storage.h"

#include <algorithm>
#include <map>

#include "compiler/import/context/intent.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

template <class Visit>
void for_each_element(const Placement& placement, std::size_t dim, std::int64_t position,
                      const Visit& visit) {
  if (dim == placement.sizes.size()) return visit(position);
  for (std::int64_t i = 0; i < placement.sizes[dim]; ++i)
    for_each_element(placement, dim + 1, position + i * placement.strides[dim], visit);
}

/// The elements of one storage that some weights take. Slices of it may interleave.
class Footprint {
 public:
  void add(const Placement& placement) {
    for_each_element(placement, 0, placement.offset, [&](std::int64_t position) {
      if (position >= std::ssize(taken_)) taken_.resize(position + 1);
      taken_[position] = true;
    });
  }

  [[nodiscard]] bool overlaps(const Placement& placement) const {
    bool found = false;
    for_each_element(placement, 0, placement.offset, [&](std::int64_t position) {
      found = found || (position < std::ssize(taken_) && taken_[position]);
    });
    return found;
  }

 private:
  std::vector<bool> taken_;
};

}  // namespace

void refuse_shared_storage(const Graph& graph, const ImportOptions& options,
                           const std::vector<Placement>& placements) {
  if (!wants_module_gradients(options)) return;
  std::map<std::string, bool> changes;
  for (const Leaf& leaf : graph.leaves) {
    if (is_weight(leaf.role)) changes[leaf.name] = would_train(options, leaf);
  }
  for (const Named& update : graph.updates) changes[update.name] = true;
  std::map<std::string, std::vector<const Placement*>> storages;
  for (const Placement& placement : placements) {
    if (changes.contains(placement.name) && std::ranges::count(placement.sizes, 0) == 0)
      storages[placement.storage].push_back(&placement);
  }
  for (auto& [storage, sharers] : storages) {
    if (sharers.size() == 1) continue;
    std::ranges::stable_partition(sharers, [&](const Placement* x) { return changes[x->name]; });
    Footprint changing;
    for (const Placement* placement : sharers) {
      if (changing.overlaps(*placement)) {
        refuse_to_train(concat("'", placement->name, "' shares its memory with another weight and ",
                               "is not tied to it, so updating one would have to change both"),
                        "Assign one Parameter to both places, or clone one of them, and save the "
                        "model again");
      }
      if (changes[placement->name]) changing.add(*placement);
    }
  }
}

}  // namespace koila
