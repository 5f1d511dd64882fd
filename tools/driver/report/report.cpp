#include "tools/driver/report/report.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>

#include "runtime/cost/measured_rates.h"
#include "runtime/cost/placement.h"
#include "runtime/support/fail.h"
#include "tools/driver/report/modules.h"

namespace koila {
namespace {

using Json = nlohmann::json;
using Totals = std::map<std::string, std::int64_t>;

constexpr std::size_t kMostModules = 20;
constexpr std::size_t kLargestValues = 10;
constexpr int kTradeoffPoints = 16;

const char* kind_of(Role role) {
  switch (role) {
    case Role::parameter:
    case Role::state:
    case Role::constant:
    case Role::update:
      return "weights";
    case Role::gradient:
    case Role::input_gradient:
    case Role::output_gradient:
      return "gradients";
    case Role::input:
    case Role::carried:
    case Role::seed:
      return "inputs";
    case Role::loss:
    case Role::output:
      return "outputs";
    case Role::temporary:
      break;
  }
  return "activations";
}

Json largest_first(const Totals& totals, const char* key) {
  std::vector<std::pair<std::string, std::int64_t>> rows(totals.begin(), totals.end());
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second; });
  Json list = Json::array();
  for (const auto& [name, bytes] : rows) {
    if (bytes > 0) list.push_back({{key, name}, {"bytes", bytes}});
  }
  return list;
}

void add_memory(const Setting& setting, const Choice& choice, const Trace& traced, Json& report) {
  Totals kinds{{"optimiser state", optimizer_bytes(setting)}};
  Totals names;
  Json largest = Json::array();
  std::int64_t rest = choice.peak_bytes - optimizer_bytes(setting);
  for (const auto& [buffer, bytes] : traced.at_peak) {
    kinds[kind_of(buffer->role)] += bytes;
    names[buffer->name] += bytes;
    rest -= bytes;
    if (largest.size() == kLargestValues) continue;
    largest.push_back({{"name", buffer->name},
                       {"kind", kind_of(buffer->role)},
                       {"bytes", bytes},
                       {"reason", buffer->reason}});
  }
  kinds["scratch and reserve"] = rest;
  report["memory_by_kind"] = largest_first(kinds, "kind");
  report["memory_by_module"] = largest_first(bytes_by_module(names, kMostModules), "module");
  report["largest_values"] = std::move(largest);
}

/// Lists a block's sweeps, each before those inside it.
void add_sweeps(const Block& block, const Choice& choice, Bindings sizes, const Json& parent,
                int depth, Json& sweeps) {
  for (const Step& step : block) {
    const auto* sweep = std::get_if<Sweep>(&step);
    if (sweep == nullptr) continue;
    const std::int64_t extent = sweep->extent.evaluate(sizes);
    const std::int64_t chunk = std::max<std::int64_t>(choice.chunks.at(sweep->id), 1);
    sweeps.push_back({{"id", sweep->id},
                      {"parent", parent},
                      {"depth", depth},
                      {"index", sweep->index},
                      {"extent", extent},
                      {"chunk", chunk},
                      {"chunks", chunk_count(extent, chunk)},
                      {"barrier", sweep->barrier},
                      {"peak_bytes", 0},
                      {"seconds", 0.0}});
    sizes.set(start_symbol(depth), 0);
    sizes.set(length_symbol(depth), chunk);
    add_sweeps(sweep->body, choice, sizes, sweep->id, depth + 1, sweeps);
  }
}

Json sweeps_of(const Setting& setting, const Choice& choice, const Trace& traced) {
  Bindings sizes = setting.sizes;
  bind(sizes, setting.machine);
  Json sweeps = Json::array();
  add_sweeps(setting.program.schedules.at(choice.schedule).body, choice, sizes, nullptr, 0, sweeps);

  std::map<Json, Json*> by_id;
  for (Json& sweep : sweeps) by_id[sweep["id"]] = &sweep;
  for (const TraceEvent& event : traced.events) {
    if (!event.sweep) continue;
    for (Json id = *event.sweep; !id.is_null(); id = by_id.at(id)->at("parent")) {
      Json& sweep = *by_id.at(id);
      sweep["peak_bytes"] = std::max(sweep["peak_bytes"].get<std::int64_t>(), event.live_bytes);
      sweep["seconds"] = sweep["seconds"].get<double>() + event.seconds;
    }
  }
  return sweeps;
}

Json nodes_of(const Trace& traced) {
  Json nodes = Json::array();
  for (const TraceEvent& event : traced.events) {
    nodes.push_back({{"name", event.call->source},
                     {"op", event.call->op},
                     {"bytes", event.own_bytes},
                     {"formula", event.own_formula.text()},
                     {"live_bytes", event.live_bytes},
                     {"seconds", event.seconds},
                     {"sweep", event.sweep ? Json(*event.sweep) : Json()}});
  }
  return nodes;
}

Json unchunked_steps(const Setting& setting) {
  const auto sweeps = static_cast<std::size_t>(setting.program.schedules.at(0).sweep_count);
  const Choice whole{0, std::vector(sweeps, std::numeric_limits<std::int64_t>::max())};
  Json steps = Json::array();
  for (const TraceEvent& event : trace(setting, whole).events) {
    steps.push_back({{"live_bytes", event.live_bytes}, {"seconds", event.seconds}});
  }
  return steps;
}

/// From the floor to where memory stops mattering, at equal ratios.
Json tradeoff(const Setting& setting, std::int64_t budget) {
  const std::int64_t floor = leanest(setting).peak_bytes;
  const std::int64_t top = std::max(floor, setting.plan.unchunked_peak_bytes);
  const double ratio = static_cast<double>(top) / static_cast<double>(floor);
  std::set<std::int64_t> budgets{floor, top, budget};
  for (int i = 1; i < kTradeoffPoints; ++i) {
    const double share = static_cast<double>(i) / kTradeoffPoints;
    budgets.insert(std::max<std::int64_t>(
        floor, std::llround(static_cast<double>(floor) * std::pow(ratio, share))));
  }
  Json points = Json::array();
  for (const std::int64_t bytes : budgets) {
    points.push_back({{"budget_bytes", bytes}, {"seconds", choose(setting, bytes).seconds}});
  }
  return points;
}

}  // namespace

Setting setting_of(const Plan& plan) {
  return {plan, plan.main, hints_of(plan), this_machine(plan.device.starts_with("cuda"))};
}

Budget budget_on(const std::string& device, std::string_view text) {
  return resolve_budget(text, [&] {
    if (device != "cpu")
      fail("this command does not look at ", device, ", so give --budget a size");
    return free_host_memory();
  });
}

Json report_of(const Plan& plan, std::int64_t budget) {
  const Setting setting = setting_of(plan);
  const Choice choice = choose(setting, budget);
  const CostModel rates = known_rates(setting.machine);
  const Trace traced = trace(setting, choice, rates);
  Json report{{"format_version", kPlanFormatVersion},
              {"model", plan.model},
              {"device", plan.device},
              {"sizes", plan.hints},
              {"notes", plan.notes},
              {"budget_bytes", budget},
              {"peak_bytes", std::max(choice.peak_bytes, peak_of_parts(setting, budget))},
              {"unchunked_peak_bytes", plan.unchunked_peak_bytes},
              {"floor_bytes", floor_bytes(setting)},
              {"seconds", traced.seconds},
              {"rates_measured", rates.measured},
              {"flops", traced.flops},
              {"spilled_bytes", traced.outside_bytes},
              {"moved_weight_bytes", std::llround(traced.moved_weight_bytes)},
              {"moved_other_bytes", std::llround(traced.moved_other_bytes)},
              {"sweeps", sweeps_of(setting, choice, traced)},
              {"nodes", nodes_of(traced)}};
  add_memory(setting, choice, traced, report);
  return report;
}

Json curves_of(const Plan& plan, std::int64_t budget) {
  const Setting setting = setting_of(plan);
  return {{"unchunked", unchunked_steps(setting)}, {"tradeoff", tradeoff(setting, budget)}};
}

}  // namespace koila
