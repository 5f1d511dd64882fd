#include "koila/distributed.h"

#include <utility>

#include "runtime/api/run_plan.h"
#include "runtime/collectives/c10d/backends.h"
#include "runtime/support/fail.h"

namespace koila {

c10::intrusive_ptr<c10d::ProcessGroup> make_process_group(const ProcessGroupOptions& options) {
  const Rendezvous rendezvous = read_rendezvous(options.timeout, options.store);
  if (rendezvous.size > 1) return open_process_group(rendezvous);
  return c10::make_intrusive<c10d::ProcessGroup>(0, 1);
}

Runner make_rank_runner(const std::filesystem::path& plan,
                        c10::intrusive_ptr<c10d::ProcessGroup> group,
                        const RunnerOptions& options) {
  if (!group) fail("make_rank_runner needs a process group");
  const auto own =
      std::make_shared<Group>(transport_over(std::move(group)), launchers_local_rank());
  std::shared_ptr<Engine> engine;
  own->transact([&] {
    engine = load_engine(plan, options, true, own);
    own->meet("load a plan");
  });
  return Runner(engine);
}

}  // namespace koila
