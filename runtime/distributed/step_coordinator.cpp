#include "runtime/distributed/step_coordinator.h"

#include <utility>

#include "runtime/collectives/collectives.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/fail.h"

namespace koila {

void StepCoordinator::check(const Plan& plan, const Group& group) {
  const auto number = stage_of(plan);
  if (number && number->stages != group.size()) {
    fail(plan.model, " was cut into ", number->stages, " stages, which need ", number->stages,
         " processes, and there ", group.size() == 1 ? "is " : "are ", group.size(),
         ". Start them with torchrun");
  }
  if (number && number->stage != group.rank()) {
    fail("this is stage ", number->stage, " of ", plan.model, ", and rank ", group.rank(),
         " needs its own");
  }
  if (number && !plan.spill.empty()) fail("a stage of a pipeline cannot spill");
  if (!number && shares_of(plan).empty() && group.size() > 1) {
    fail("the plan of ", plan.model, " is for one process, and there are ", group.size(),
         ". Compile it with --ranks or --stages");
  }
}

StepCoordinator::StepCoordinator(const Plan& plan, const Weights& weights, BudgetState& budget,
                                 std::shared_ptr<Group> group)
    : plan_(&plan),
      weights_(&weights),
      budget_(&budget),
      group_(std::move(group)),
      plan_fingerprint_(plan_fingerprint(plan)),
      weights_compared_(stage_of(plan).has_value()) {}

MicrobatchTuner* StepCoordinator::tuner_of(Entry& entry) {
  if (!stage_of(*plan_)) return nullptr;
  return &tuners_.try_emplace(&entry, *plan_, entry.program(), entry.schedule_cache())
              .first->second;
}

Bindings StepCoordinator::begin(const Entry& entry, const NamedTensors& inputs,
                                const RandomState& random) {
  NamedShapes shapes;
  for (const auto& [name, tensor] : inputs) {
    if (tensor.defined() && !tensor.is_nested()) shapes[name] = tensor.sizes().vec();
  }
  std::vector<std::int64_t> shares = own_shares(*plan_, entry.program(), shapes);
  if (group_->size() == 1) return bind_shares(*plan_, {shares}, 0);

  Fingerprint fingerprint{plan_fingerprint_,
                          &entry.program() == &plan_->main ? "training mode" : "eval mode",
                          concat("the seed ", random.seed, " at step ", random.step)};
  std::ranges::move(input_fingerprint(entry.program(), inputs), std::back_inserter(fingerprint));
  shares.push_back(weights_compared_ ? 0 : 1);
  const auto settled = compare_fingerprints(*group_, fingerprint, std::move(shares));
  // Only when a runner is new, since optimisers on different processors may round differently.
  if (std::ranges::any_of(settled, [](const auto& rank) { return rank.back() != 0; })) {
    NamedTensors all = weights_->with_role(Role::parameter);
    all.merge(weights_->with_role(Role::state));
    compare_fingerprints(*group_, {"weights with the digest " + digest_of(all)}, {});
  }
  weights_compared_ = true;
  return bind_shares(*plan_, settled, group_->rank());
}

Bindings StepCoordinator::even_sizes(const Entry& entry, const NamedShapes& shapes) const {
  const std::vector all(group_->size(), own_shares(*plan_, entry.program(), shapes));
  return bind_shares(*plan_, all, group_->rank());
}

std::int64_t StepCoordinator::step(Entry& entry, const NamedTensors& inputs,
                                   const RandomState& random,
                                   const std::function<void(const Bindings& known)>& run) {
  const std::scoped_lock lock(mutex_);
  const GroupScope scope(*group_);
  const auto work = [&] {
    try_.reset();
    run(begin(entry, inputs, random));
  };
  return group_->transact(work, [&](const std::exception& error) {
    if (!try_ || !is_out_of_memory(error)) return false;
    budget_->pool().trim();
    if (MicrobatchTuner* tuner = tuner_of(entry)) {
      tuner->retreat(try_->key, try_->fitting);
    } else {
      entry.schedule_cache().retreat(try_->key, try_->fitting.choice);
    }
    return true;
  });
}

void StepCoordinator::prepare(const Request& request) {
  if (MicrobatchTuner* tuner = tuner_of(*request.entry)) {
    const Ledger& ledger = budget_->ledger();
    microbatching_ = tuner->agree(*group_, request.key, ledger.room(), ledger.limit());
  }
}

Fitting StepCoordinator::choose(const Request& request, std::int64_t room, std::int64_t limit) {
  MicrobatchTuner* tuner = tuner_of(*request.entry);
  const std::optional<Fitting> fitting =
      tuner != nullptr ? tuner->fit(request.key, microbatching_, room)
                       : request.entry->schedule_cache().choose(request.key, room, limit);
  if (!fitting) {
    throw BudgetError("another runner took the memory that the stages had counted on", limit);
  }
  try_ = {request.key, *fitting};
  return *fitting;
}

void StepCoordinator::await_commit() { group_->meet("end a step"); }

}  // namespace koila
