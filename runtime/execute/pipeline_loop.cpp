#include "runtime/cost/pipeline_loop.h"

#include <deque>

#include "runtime/collectives/collectives.h"
#include "runtime/cost/simulate.h"
#include "runtime/execute/executable.h"
#include "runtime/execute/frame.h"

namespace koila {

void Executable::run_pipeline_loop(const Item& item, const Sweep& sweep, RunState& run) {
  std::vector<std::span<const Item>> legs;
  auto begin = item.body.begin();
  for (auto next = begin; next != item.body.end();) {
    if (is_transfer(*(next++)->step)) legs.emplace_back(std::exchange(begin, next), next);
  }
  legs.emplace_back(begin, item.body.end());

  const std::int64_t extent = sweep.extent.evaluate(run.frame.bindings());
  const std::int64_t chunk = run.chunks.at(static_cast<std::size_t>(sweep.id));
  const std::int64_t count = chunk_count(extent, chunk);
  // A chunk's frame shares what stands around the sweep, and has its own temporaries.
  struct UnderWay {
    Frame frame;
    std::size_t leg = 0;
  };
  std::deque<UnderWay> under_way;
  HeldTransfers transfers;
  const Folders none;  // a stage spills nothing
  std::int64_t start = 0;
  for (std::int64_t tick = 0; tick < count || !under_way.empty(); ++tick) {
    if (tick < count) {
      const std::int64_t length = chunk_length(extent, chunk, tick);
      Bindings& bindings = under_way.emplace_back(UnderWay{run.frame}).frame.bindings();
      bindings.set(start_symbol(0), start);
      bindings.set(length_symbol(0), length);
      start += length;
    }
    for (UnderWay& one : under_way) {
      SpillManager spill_manager(one.frame, run.pool, none, Streaming::none);
      RunState own{one.frame, spill_manager, run.chunks, run.pool, run.ledger, run.profile};
      run_block(legs[one.leg++], own, 1);
      run.iterations += own.iterations;
    }
    if (under_way.front().leg == legs.size()) {
      under_way.pop_front();
      ++run.iterations;
    }
    transfers.send();
  }
}

}  // namespace koila
