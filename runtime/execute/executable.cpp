#include "runtime/execute/executable.h"

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/cost/pipeline_loop.h"
#include "runtime/cost/simulate.h"
#include "runtime/execute/frame.h"
#include "runtime/execute/profile.h"
#include "runtime/support/fail.h"

namespace koila {

Executable::Executable(const Program& program, const Schedule& schedule, c10::Device device)
    : backward_uses_(program.buffers.size()) {
  const Lifetimes lifetimes = lifetimes_of(program, schedule);
  items_ = resolve(program, schedule, schedule.body, lifetimes, device);
  std::vector<SharedBuffer> next;
  for (std::size_t i = items_.size(); i-- > 0;) {
    Item& item = items_[i];
    if (const auto* sweep = std::get_if<Sweep>(item.step)) {
      for (const BufferId id : shared_by_chunks(program, schedule, *sweep, lifetimes.steps[i].body))
        item.shared.push_back({id, writes(item.body, id)});
      if (!item.shared.empty()) item.next_shared = std::exchange(next, item.shared);
    } else if (const auto* call = std::get_if<Call>(item.step)) {
      const auto cleared = cleared_gradient(program, schedule, *call);
      if (cleared && item.allocate == std::vector{*cleared}) item.clears = cleared;
    } else {
      next.clear();
    }
  }
  for (std::size_t i = 0; i < items_.size() && !pause_; ++i) {
    if (std::holds_alternative<Pause>(*items_[i].step)) {
      pause_ = i;
      mark_uses(std::span(items_).subspan(i));
    }
  }
}

std::vector<Executable::Item> Executable::resolve(const Program& program, const Schedule& schedule,
                                                  const Block& block, const Lifetimes& lifetimes,
                                                  c10::Device device) {
  std::vector<Item> items(block.size());
  for (std::size_t i = 0; i < block.size(); ++i) {
    Item& item = items[i];
    const Lifetimes::Entry& entry = lifetimes.steps.at(i);
    item.step = &block[i];
    item.allocate = entry.allocate;
    item.release = entry.release;
    // The caller gives these at the Pause.
    std::erase_if(item.allocate, [&](BufferId id) {
      return buffer_of(program, schedule, id).role == Role::output_gradient;
    });
    if (const auto* call = std::get_if<Call>(item.step)) {
      item.call.emplace(program, schedule, *call, device);
      for (const View* view :
           spilled_views(program, schedule, *call, Streaming::inputs_and_outputs))
        item.accesses.push_back({view, item.call->writes(*view)});
    } else if (const auto* sweep = std::get_if<Sweep>(item.step)) {
      item.body = resolve(program, schedule, sweep->body, entry.body, device);
    }
  }
  return items;
}

bool Executable::writes(std::span<const Item> items, BufferId id) {
  const auto changes = [id](const Access& one) { return one.writes && one.view->buffer == id; };
  return std::ranges::any_of(items, [&](const Item& item) {
    return std::ranges::any_of(item.accesses, changes) || writes(item.body, id);
  });
}

void Executable::mark_uses(std::span<const Item> items) {
  for (const Item& item : items) {
    mark_uses(item.body);
    const auto* call = std::get_if<Call>(item.step);
    for (const View* view : call == nullptr ? std::vector<const View*>() : views_of(*call)) {
      if (const auto index = static_cast<std::size_t>(view->buffer);
          index < backward_uses_.size()) {
        backward_uses_[index] = true;
      }
    }
  }
}

bool Executable::backward_uses(BufferId id) const {
  return backward_uses_.at(static_cast<std::size_t>(id));
}

void Executable::add_spilled(std::span<const Item> items, std::set<BufferId>& named) {
  for (const Item& item : items) {
    for (const Access& access : item.accesses) named.insert(access.view->buffer);
    add_spilled(item.body, named);
  }
}

void Executable::run_exchanging(RunState& run) const {
  std::vector<std::set<BufferId>> named(items_.size());
  std::map<BufferId, std::size_t> last;
  for (std::size_t i = 0; i < items_.size(); ++i) {
    add_spilled({&items_[i], 1}, named[i]);
    for (const BufferId id : named[i]) last[id] = i;
  }
  NamedTensors finished;
  const auto exchange = [&](const std::vector<std::string>& needed) {
    run.pool.synchronize();
    run.exchange(needed, std::exchange(finished, {}));
  };
  for (std::size_t i = 0; i < items_.size(); ++i) {
    std::vector<std::string> needed;
    for (const BufferId id : named[i]) {
      if (is_weight(run.frame.buffer(id).role)) needed.push_back(run.frame.buffer(id).name);
    }
    if (!needed.empty()) exchange(needed);
    run_block({&items_[i], 1}, run, 0);
    for (const BufferId id : named[i]) {
      if (run.frame.buffer(id).role != Role::gradient || last[id] != i) continue;
      run.spill_manager.finish(id);
      finished[run.frame.buffer(id).name] = run.frame.tensor(id);
      run.frame.release(id);
    }
  }
  exchange({});
}

void Executable::run_forward(RunState& run) const {
  if (run.exchange) {
    run_exchanging(run);
    return;
  }
  run_block(std::span(items_).first(pause_ ? *pause_ + 1 : items_.size()), run, 0);
}

void Executable::run_backward(RunState& run) const {
  run_block(std::span(items_).subspan(pause_ ? *pause_ + 1 : items_.size()), run, 0);
}

void Executable::run_block(std::span<const Item> items, RunState& run, int depth) {
  for (const Item& item : items) {
    if (run.poll) run.poll();
    if (run.profile == nullptr || !item.call) {
      run_item(item, run, depth);
      continue;
    }
    const Call& call = std::get<Call>(*item.step);
    Profile::Event event{.call = &call, .flops = call.flops.evaluate(run.frame.bindings())};
    const std::int64_t before = run.ledger.held();
    run.ledger.take_recent_peak();
    event.start = Profile::Clock::now();
    run_item(item, run, depth);
    run.pool.synchronize();
    event.end = Profile::Clock::now();
    event.live_bytes = run.ledger.take_recent_peak();
    event.own_bytes = event.live_bytes - before;
    run.profile->events.push_back(event);
  }
}

void Executable::run_item(const Item& item, RunState& run, int depth) {
  for (const BufferId id : item.allocate) {
    run.spill_manager.allocate(id);
  }
  if (item.clears) {
    run.spill_manager.clear(*item.clears);
  } else if (item.call) {
    run.spill_manager.fetch(item.accesses, depth);
    item.call->run(run.frame);
    run.spill_manager.write_back(depth);
  } else if (const auto* sweep = std::get_if<Sweep>(item.step)) {
    run_sweep(item, *sweep, run, depth);
  }
  for (const BufferId id : item.release) {
    run.spill_manager.release(id);
  }
}

void Executable::run_sweep(const Item& item, const Sweep& sweep, RunState& run, int depth) {
  if (depth == 0 && sweep.kind == Sweep::Kind::pipelined) {
    run_pipeline_loop(item, sweep, run);
    return;
  }
  Bindings& bindings = run.frame.bindings();
  const std::int64_t extent = sweep.extent.evaluate(bindings);
  const std::int64_t chunk = run.chunks.at(static_cast<std::size_t>(sweep.id));
  const std::int64_t count = chunk_count(extent, chunk);
  const SweepStaging staging =
      item.shared.empty() ? SweepStaging::by_call : run.staging[static_cast<std::size_t>(sweep.id)];
  if (staging != SweepStaging::by_call)
    run.spill_manager.bring_in(item.shared, item.next_shared, staging);
  std::int64_t start = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t length = chunk_length(extent, chunk, i);
    bindings.set(start_symbol(depth), start);
    bindings.set(length_symbol(depth), length);
    run_block(item.body, run, depth + 1);
    start += length;
    ++run.iterations;
  }
  run.spill_manager.leave(depth + 1);
  if (staging != SweepStaging::by_call) run.spill_manager.send_out(item.shared, staging);
}

}  // namespace koila
