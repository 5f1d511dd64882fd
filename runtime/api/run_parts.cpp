// Runs the parts that come before a program, as runtime/plan/parts.h describes them.

#include <algorithm>

#include "runtime/api/engine.h"
#include "runtime/execute/profile.h"
#include "runtime/plan/parts.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Added to the seed at each turn of a loop, whose nodes would draw the same numbers again.
constexpr std::uint64_t kSeedStride = 0x9e3779b97f4a7c15;

}  // namespace

Request Engine::run_parts(Entry& entry, const NamedTensors& inputs, const Bindings& known,
                          Stepped& totals, Profile* profile) {
  const std::vector<ProgramPart>& parts = entry.program().parts;
  if (profile != nullptr) {
    profile->events.clear();
    profile->parts.clear();
  }
  Bindings sizes = known;
  // These stay on the accounts of the parts that made them, so the budget never loses sight of one.
  NamedTensors carried;
  std::uint64_t turns = 0;
  for (std::size_t at = 0;;) {
    Entry& current = at < parts.size() ? entry.part(at) : entry;
    Request request = request_for(current, inputs, sizes);
    for (const BufferId id : current.ids(Role::carried)) {
      const std::string& name = current.buffer(id).name;
      if (!carried.contains(name)) fail("no part of the plan makes '", name, "'");
      request.carried[name] = carried[name];
    }
    carried = request.carried;
    if (at == parts.size()) return request;

    request.random.seed += turns * kSeedStride;
    sizes = request.key.sizes;
    NamedTensors outputs;
    const std::size_t events = profile == nullptr ? 0 : profile->events.size();
    try {
      totals.restarts += attempt(request, nullptr, [&](auto& execution, bool /*resumed*/) {
        if (profile != nullptr) profile->events.resize(events);
        execution->run_forward(request, weights_, profile);
        outputs = execution->tensors(Role::output);
        totals.result.chunks += execution->chunks();
        totals.planned_peak_bytes =
            std::max(totals.planned_peak_bytes, execution->choice().peak_bytes);
      });
    } catch (const BudgetError& error) {
      throw BudgetError(
          concat(error.what(), "\nThat is only the least for the part that was to run next",
                 turns > 0 ? concat(", after ", turns, " turns of a loop") : "",
                 ". The data decide what the rest needs, so leave room for more."),
          error.required_bytes());
    }
    if (profile != nullptr) profile->parts.emplace_back(profile->setting.value(), profile->choice);

    std::size_t next = parts[at].next;
    for (const auto& [name, tensor] : outputs) {
      if (name == kCondition) {
        if (tensor.item().toLong() == 0) next = parts[at].otherwise.value_or(next);
      } else if (const auto symbol = symbol_set_by(name)) {
        const std::int64_t size = tensor.item().toLong();
        if (size < 0) fail("with these inputs, the size ", name, " is ", size);
        sizes.set(*symbol, size);
      } else {
        carried[name] = tensor;
      }
    }
    if (next <= at) ++turns;
    at = next;
  }
}

}  // namespace koila
