#include "runtime/execute/profile.h"

#include <algorithm>
#include <functional>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <unordered_map>

#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"

namespace koila {
namespace {

using Milliseconds = std::chrono::duration<double, std::milli>;
using Microseconds = std::chrono::duration<double, std::micro>;

struct Row {
  std::string name;
  std::int64_t calls = 0;
  double milliseconds = 0;
  double predicted = 0;  // milliseconds too
  double flops = 0;
  std::int64_t own_bytes = 0;
  std::int64_t live_bytes = 0;
};

std::string shapes_of(const Call& call) {
  constexpr std::size_t kShown = 4;
  const std::vector<const View*> views = views_of(call);
  std::string text;
  for (std::size_t i = 0; i < std::min(views.size(), kShown); ++i) {
    text += concat(i == 0 ? "" : " ", views[i]->shape);
  }
  return views.size() > kShown ? text + " ..." : text;
}

/// The slowest first.
std::vector<Row> rows_by(const Profile& profile, const Trace& predicted,
                         const std::function<std::string(const Call&)>& name_of) {
  std::map<std::string, Row> by_name;
  std::unordered_map<const Call*, Row*> by_call;
  for (const Profile::Event& event : profile.events) {
    Row*& row = by_call[event.call];
    if (row == nullptr) {
      const std::string name = name_of(*event.call);
      row = &by_name.try_emplace(name, Row{.name = name}).first->second;
    }
    ++row->calls;
    row->milliseconds += Milliseconds(event.end - event.start).count();
    row->flops += static_cast<double>(event.flops);
    row->own_bytes = std::max(row->own_bytes, event.own_bytes);
    row->live_bytes = std::max(row->live_bytes, event.live_bytes);
  }
  for (const TraceEvent& event : predicted.events) {
    if (const auto row = by_call.find(event.call); row != by_call.end())
      row->second->predicted += 1e3 * event.seconds;
  }
  std::vector<Row> rows;
  rows.reserve(by_name.size());
  for (const auto& [name, row] : by_name) {
    rows.push_back(row);
  }
  std::ranges::stable_sort(rows, std::greater(), &Row::milliseconds);
  return rows;
}

void print(std::ostream& out, const char* title, const std::vector<Row>& rows, std::size_t shown,
           double total) {
  out << "\n        ms  predicted      %    calls  GFLOP/s        own       live  " << title
      << '\n';
  for (std::size_t i = 0; i < std::min(rows.size(), shown); ++i) {
    const Row& row = rows[i];
    out << std::setw(10) << row.milliseconds << std::setw(11) << row.predicted << std::setw(7)
        << 100 * row.milliseconds / total << std::setw(9) << row.calls << std::setw(9)
        << row.flops / row.milliseconds / 1e6 << std::setw(11) << format_bytes(row.own_bytes)
        << std::setw(11) << format_bytes(row.live_bytes) << "  " << printable(row.name) << '\n';
  }
  if (rows.size() > shown) {
    out << "  and " << rows.size() - shown << " more\n";
  }
}

}  // namespace

std::string profile_table(const Profile& profile, const CostModel& rates, std::size_t rows) {
  if (profile.events.empty()) {
    return "The step made no calls.\n";
  }
  const double total =
      Milliseconds(profile.events.back().end - profile.events.front().start).count();
  const auto op = [](const Call& call) { return call.op; };
  const auto node = [](const Call& call) { return call.source; };
  const auto kind = [](const Call& call) { return concat(call.op, " ", shapes_of(call)); };
  Trace predicted = trace(profile.setting.value(), profile.choice, rates);
  for (const auto& [setting, choice] : profile.parts) {
    const Trace part = trace(setting, choice, rates);
    predicted.events.insert(predicted.events.end(), part.events.begin(), part.events.end());
    predicted.seconds += part.seconds;
  }
  std::ostringstream out;
  out << std::fixed << std::setprecision(1) << profile.events.size() << " calls in " << total
      << " ms, where " << 1e3 * predicted.seconds << " ms were predicted\n";
  print(out, "operator", rows_by(profile, predicted, op), profile.events.size(), total);
  print(out, "node", rows_by(profile, predicted, node), rows, total);
  print(out, "operator and shapes", rows_by(profile, predicted, kind), rows, total);
  return out.str();
}

std::string profile_trace(const Profile& profile) {
  std::string text = "{\"traceEvents\":[";
  const auto add = [&text](const nlohmann::json& event) {
    text += text.ends_with('[') ? "\n" : ",\n";
    text += event.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  };
  for (const Profile::Event& event : profile.events) {
    const double start = Microseconds(event.start - profile.events.front().start).count();
    add({{"name", event.call->op},
         {"ph", "X"},
         {"pid", 1},
         {"tid", 1},
         {"ts", start},
         {"dur", Microseconds(event.end - event.start).count()},
         {"args",
          {{"node", event.call->source},
           {"shapes", shapes_of(*event.call)},
           {"own_bytes", event.own_bytes}}}});
    add({{"name", "memory"},
         {"ph", "C"},
         {"pid", 1},
         {"ts", start},
         {"args", {{"bytes", event.live_bytes}}}});
  }
  return text + "\n]}\n";
}

}  // namespace koila
