#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <vector>

#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"
#include "tools/driver/report/views.h"

namespace koila {
namespace {

using Json = nlohmann::json;
using Row = std::vector<std::string>;

constexpr double kBarCells = 30;
// A longer cell pushes its own row's others along, and does not widen the column.
constexpr std::size_t kMaxColumn = 56;

std::string text(const Json& value) { return value.is_string() ? printable(value) : value.dump(); }

std::string bytes(const Json& value) { return format_bytes(value); }

/// `alignment` has an 'l' or an 'r' for each column.
void print_table(std::ostream& out, std::string_view alignment, const std::vector<Row>& rows) {
  std::vector<std::size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], std::min(row[i].size(), kMaxColumn));
  }
  for (const Row& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      line += concat("  ", alignment[i] == 'l' ? std::left : std::right,
                     std::setw(static_cast<int>(widths[i])), row[i]);
    }
    out << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

void print_shares(std::ostream& out, const Json& report, const std::string& key) {
  out << "\nAt the peak, by " << key << '\n';
  std::vector<Row> rows;
  for (const Json& item : report.at("memory_by_" + key)) {
    const double share = item.at("bytes").get<double>() / report.at("peak_bytes").get<double>();
    const std::string name = text(item.at(key));
    rows.push_back({name.empty() ? "(top level)" : name, bytes(item.at("bytes")),
                    std::string(std::llround(share * kBarCells), '#')});
  }
  print_table(out, "lrl", rows);
}

void print_largest(std::ostream& out, const Json& values) {
  out << "\nAt the peak, the largest values\n";
  std::vector<Row> rows;
  for (const Json& value : values) {
    rows.push_back({text(value.at("name")), bytes(value.at("bytes")), text(value.at("kind")),
                    text(value.at("reason"))});
  }
  print_table(out, "lrll", rows);
}

void print_sweeps(std::ostream& out, const Json& sweeps) {
  if (sweeps.empty()) {
    out << "\nNo sweeps: the step runs whole.\n";
    return;
  }
  out << "\nSweeps\n";
  std::vector<Row> rows{{"", "index", "size", "chunk", "chunks", "peak", "barrier"}};
  for (const Json& sweep : sweeps) {
    const std::string indent(2 * sweep.at("depth").get<std::size_t>(), ' ');
    rows.push_back({text(sweep.at("id")), indent + text(sweep.at("index")),
                    text(sweep.at("extent")), text(sweep.at("chunk")), text(sweep.at("chunks")),
                    bytes(sweep.at("peak_bytes")), text(sweep.at("barrier"))});
  }
  print_table(out, "rlrrrrl", rows);
}

}  // namespace

std::string text_view(const Json& report) {
  std::ostringstream out;
  out << text(report.at("model")) << " on " << text(report.at("device"));
  for (const auto& [name, size] : report.at("sizes").items())
    out << ", " << printable(name) << " = " << size;
  out << '\n';
  print_table(out, "lr",
              {{"budget", bytes(report.at("budget_bytes"))},
               {"peak", bytes(report.at("peak_bytes"))},
               {"peak without chunking", bytes(report.at("unchunked_peak_bytes"))},
               {"floor", bytes(report.at("floor_bytes"))}});
  print_shares(out, report, "kind");
  print_shares(out, report, "module");
  print_largest(out, report.at("largest_values"));
  print_sweeps(out, report.at("sweeps"));
  if (!report.at("notes").empty()) out << "\nNotes\n";
  for (const Json& note : report.at("notes")) out << "  " << text(note) << '\n';
  return out.str();
}

}  // namespace koila
