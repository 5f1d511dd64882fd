#include "tools/driver/run/rank.h"

#include <numeric>
#include <sstream>

#include "runtime/api/engine.h"
#include "runtime/api/process.h"
#include "runtime/api/run_plan.h"
#include "runtime/collectives/join.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/fail.h"

namespace koila {

Rank::Rank(std::shared_ptr<Group> group, std::vector<std::int64_t> shares, Outputs outputs)
    : group_(std::move(group)), shares_(std::move(shares)), outputs_(std::move(outputs)) {
  if (shares_.empty()) return;
  if (std::ssize(shares_) != group_->size() || std::reduce(shares_.begin(), shares_.end()) == 0) {
    fail("--shares needs a number for each of the ", group_->size(), " ranks, not all of them 0");
  }
}

void Rank::run(const RankOptions& options, const Outputs& outputs,
               const std::function<void(const Rank&)>& command) {
  std::vector<std::filesystem::path> taken{options.store};
  for (const auto& [option, path] : outputs) {
    check_distinct(option, path, taken);
    taken.push_back(path);
  }
  set_up_process(options.tf32);
  const auto group = join_group(std::chrono::seconds(options.timeout), options.store);
  group->transact([&] {
    command(Rank(group, options.shares, outputs));
    group->meet("finish");
  });
}

Runner Rank::load(const std::filesystem::path& plan, const RunnerOptions& options,
                  bool with_eval) const {
  Runner runner(load_engine(plan, options, with_eval, group_));
  if (!shares_.empty() && shares_of(runner.engine().plan()).empty()) {
    fail("--shares needs a plan that was compiled with --ranks");
  }
  return runner;
}

std::pair<std::int64_t, std::int64_t> Rank::part(const Runner& runner, std::int64_t count) const {
  if (shares_of(runner.engine().plan()).empty()) return {0, count};
  const auto before = [&](int rank) -> std::int64_t {
    return shares_.empty() ? rank : std::reduce(shares_.begin(), shares_.begin() + rank);
  };
  const auto start = [&](int rank) {
    return static_cast<std::int64_t>(__int128_t{count} * before(rank) / before(group_->size()));
  };
  return {start(group_->rank()), start(group_->rank() + 1) - start(group_->rank())};
}

void Rank::protect_inputs() const {
  std::ostringstream own;
  for (const std::filesystem::path& path : inputs_.paths()) own << std::filesystem::absolute(path);
  std::vector<std::filesystem::path> all = inputs_.paths();  // first, as the user spells them
  for (const std::string& text : group_->gather("name their files", own.str())) {
    std::istringstream list(text);
    for (std::filesystem::path path; list >> path;) all.push_back(path);
  }
  if (!leads()) return;
  for (const auto& [option, path] : outputs_) check_distinct(option, path, all);
}

void Rank::agree_on(Fingerprint fingerprint) const {
  fingerprint.push_back(
      shares_.empty() ? "no --shares" : concat("--shares ", Shape(shares_.begin(), shares_.end())));
  compare_fingerprints(*group_, fingerprint, {});
}

}  // namespace koila
