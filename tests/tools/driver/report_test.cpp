#include "tools/driver/report/report.h"

#include <doctest/doctest.h>

#include "runtime/plan/machine.h"
#include "tools/driver/report/modules.h"
#include "tools/driver/report/views.h"

namespace koila {
namespace {

using doctest::Contains;
using Json = nlohmann::json;
using Totals = std::map<std::string, std::int64_t>;

constexpr std::int64_t kRow = 4096;  // bytes in a row of x, of the hidden value and of the weight

/// One call in a sweep over 100 rows, in chunks of at most 10.
Plan sample_plan(const std::string& node) {
  const Size batch = Symbol("batch");
  const Size chunk = length_symbol(0);
  const auto view = [](std::uint32_t id, const Size& rows) {
    return View{BufferId{id}, 0, {rows, 1024}, {1024, 1}};
  };
  const Call call{"koila::matmul", {view(2, chunk), view(0, chunk), view(1, 1)}, {}, 0, 0, node};
  const Schedule schedule{{{node, Role::temporary, DType::f32, {chunk * 1024}}},
                          {Sweep{0, "batch", batch, "bn needs the mean", {call}}},
                          1};
  Plan plan{.model = "a.onnx",
            .device = "cpu",
            .hints = {{"batch", 100}},
            .max_chunk = 10,
            .pinned_chunk = true};
  plan.main = {{{"x", Role::input, DType::f32, {batch, 1024}},
                {"fc.weight", Role::parameter, DType::f32, {1, 1024}}},
               {},
               {schedule}};
  return plan;
}

TEST_CASE("a report accounts for every byte of the peak") {
  const Json report = report_of(sample_plan("/fc/Gemm"), 1 << 20);
  const std::int64_t reserve = reserve_bytes(this_machine(false));
  CHECK(report["peak_bytes"] == (100 + 10 + 1) * kRow + reserve);

  Totals kinds;
  for (const Json& row : report["memory_by_kind"]) kinds[row["kind"]] = row["bytes"];
  CHECK(kinds == Totals{{"inputs", 100 * kRow},
                        {"activations", 10 * kRow},
                        {"weights", kRow},
                        {"scratch and reserve", reserve}});
  CHECK(report["memory_by_module"][1] == Json{{"module", "fc"}, {"bytes", 11 * kRow}});
  CHECK(report["largest_values"][0]["name"] == "x");
  CHECK(report["sweeps"][0]["chunks"] == 10);
  CHECK(report["sweeps"][0]["peak_bytes"] == report["peak_bytes"]);
  CHECK(report["nodes"][0]["bytes"] == 10 * kRow);
  CHECK(parse_size(report["nodes"][0]["formula"].get<std::string>()) ==
        Size(length_symbol(0)) * kRow);
}

TEST_CASE("the unchunked curve runs each sweep in one chunk") {
  const Json curves = curves_of(sample_plan("/fc/Gemm"), 1 << 20);
  CHECK(curves["unchunked"][0]["live_bytes"] ==
        (100 + 100 + 1) * kRow + reserve_bytes(this_machine(false)));
}

TEST_CASE("the text shows barriers, and no name controls the terminal") {
  const std::string text = text_view(report_of(sample_plan("\x1b[2Jgone"), 1 << 20));
  CHECK(text.c_str() == Contains("a.onnx on cpu, batch = 100"));
  CHECK(text.c_str() == Contains("bn needs the mean"));
  CHECK(text.c_str() == Contains("?[2Jgone"));
  CHECK(text.find('\x1b') == std::string::npos);
}

TEST_CASE("nodes and weights meet in their module, at the depth that fits") {
  const Totals names{{"/layer1/layer1.0/conv/Conv", 1},
                     {"layer1.0.conv.weight", 2},
                     {"layer1.0.bn.bias", 4},
                     {"/layer1/layer1.1/Add", 8},
                     {"/Relu", 16},
                     {"image", 32}};
  CHECK(bytes_by_module(names, 4) ==
        Totals{{"", 48}, {"layer1.0.bn", 4}, {"layer1.0.conv", 3}, {"layer1.1", 8}});
  CHECK(bytes_by_module(names, 3) == Totals{{"", 48}, {"layer1.0", 7}, {"layer1.1", 8}});
  CHECK(bytes_by_module(names, 1) == Totals{{"", 48}, {"layer1", 15}});
}

}  // namespace
}  // namespace koila
