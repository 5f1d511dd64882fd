#include "tests/exact/job.h"

#include <ATen/Parallel.h>
#include <doctest/doctest.h>

#include <numeric>
#include <thread>

#include "runtime/collectives/join.h"
#include "runtime/cost/simulate.h"
#include "runtime/distributed/fingerprint.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/ranks.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/reference.h"

namespace koila {

Job::Job(int size) : groups_(size) {
  ::setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  run([&](int rank) {
    groups_[rank] = std::make_shared<Group>(connect({.rank = rank,
                                                     .size = size,
                                                     .timeout = std::chrono::seconds(60),
                                                     .file = folder_ / "store"}));
  });
}

std::vector<std::string> Job::attempt(const std::function<void(int rank)>& work) const {
  std::vector<std::string> errors(size());
  std::vector<std::jthread> threads;
  threads.reserve(size());
  for (int rank = 0; rank < size(); ++rank) {
    threads.emplace_back([&, rank] {
      try {
        at::set_num_threads(this_machine(false).threads);
        work(rank);
      } catch (const std::exception& error) {
        errors[rank] = message_of(error);
      }
    });
  }
  threads.clear();
  return errors;
}

void Job::run(const std::function<void(int rank)>& work) const {
  for (const std::string& error : attempt(work)) REQUIRE(error == "");
}

const Plan& plan_of(const Compiled& compiled, int rank) {
  return rank == 0 || compiled.later_stages.empty() ? compiled.plan
                                                    : compiled.later_stages.at(rank - 1).plan;
}

Runner Job::runner(const Compiled& compiled, const NamedTensors& weights, int rank,
                   std::int64_t budget) const {
  return Runner(make_engine(plan_from_json(to_json({plan_of(compiled, rank), "weights"})).plan,
                            weights_from(weights), {.budget = std::to_string(budget)},
                            groups_[rank]));
}

NamedTensors share_of(const Plan& plan, NamedTensors tensors,
                      const std::vector<std::int64_t>& shares, int rank) {
  for (const Buffer& buffer : plan.main.buffers) {
    const auto shared = shared_axis(buffer);
    const char* prefix =
        buffer.role == Role::input ? "" : (buffer.role == Role::output ? "output/" : "grad/");
    const auto found = tensors.find(prefix + buffer.name);
    if (!shared || found == tensors.end()) continue;
    const auto axis = static_cast<std::int64_t>(shared->axis);
    const std::int64_t each = found->second.size(axis) / std::reduce(shares.begin(), shares.end());
    found->second = found->second.narrow(
        axis, each * std::reduce(shares.begin(), shares.begin() + rank), each * shares[rank]);
  }
  return tensors;
}

std::int64_t floor_of(const Plan& plan, const std::vector<std::int64_t>& shares, int rank) {
  std::vector<std::vector<std::int64_t>> each;
  each.reserve(shares.size());
  for (const std::int64_t share : shares) each.push_back({share});
  Bindings sizes = bind_shares(plan, each, rank);
  for (const auto& [name, hint] : plan.hints) {
    if (!sizes.find(Symbol(name))) sizes.set(Symbol(name), hint);
  }
  return leanest({plan, plan.main, sizes, this_machine(false)}).peak_bytes;
}

Problem::Problem(Graph model, std::uint32_t seed) : graph(std::move(model)) {
  const bool trains = graph.outputs[0].name == "loss";
  if (!trains) graph.updates.clear();
  options = options_for(graph, trains);
  NamedTensors leaves = random_leaves(graph, seed);
  wanted = reference_step(graph, leaves, trains);
  weights = with_role(graph, leaves, true);
  inputs = with_role(graph, leaves, false);
}

}  // namespace koila
