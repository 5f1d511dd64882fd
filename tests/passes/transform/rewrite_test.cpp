#include <doctest/doctest.h>

#include "passes/transform/pattern_fusion.h"
#include "passes/transform/simplify.h"
#include "tests/passes/inspection.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

Graph with_x(const std::string& body) {
  return parse_graph(R"(dim N = 8  %x = input "x" : f32[N, 4] batch_axis 0 )" + body +
                     R"( output "y" = %y)");
}

std::string number(const std::string& name, const std::string& value) {
  return " %" + name + " = aten::full() {dtype=f32, shape=[], value=" + value + "} ";
}

TEST_CASE("simplify drops dead and repeated work") {
  CHECK(work_of(simplify(with_x(
            "%a = aten::exp(%x) %b = aten::exp(%x) %c = aten::log(%x) %y = aten::mul(%a, %b)"))) ==
        "exp mul");
}

TEST_CASE("simplify folds literals and identities") {
  const std::string one = number("four", "4.0") + number("two", "2.0") +
                          "%root = aten::sqrt(%four) %one = aten::div(%root, %two)";
  CHECK(work_of(simplify(with_x(one + " %y = aten::mul(%x, %one)"))).empty());
  CHECK(work_of(simplify(with_x(number("three", "3.0") + "%y = aten::pow(%x, %three)"))) ==
        "mul mul");
}

TEST_CASE("simplify keeps a product with zero, which carries NaN") {
  CHECK(work_of(simplify(with_x(number("zero", "0.0") + "%y = aten::mul(%x, %zero)"))) == "mul");
}

TEST_CASE("simplify moves a constant factor out of a sum") {
  const std::string scaled = R"(%s = input "s" : f32[4]  %p = aten::mul(%x, %s) )";
  CHECK(work_of(simplify(with_x(scaled + "%y = aten::sum(%p) {dims=[0]}"))) == "sum mul");
  CHECK(work_of(simplify(with_x(scaled + "%y = aten::sum(%p) {dims=[1]}"))) == "mul sum");
}

TEST_CASE("pattern fusion finds GELU, and nothing that only looks like it") {
  const auto gelu = [](const std::string& root) {
    return work_of(pattern_fusion(
        with_x(number("root", root) + number("one", "1.0") + number("half", "0.5") +
               "%a = aten::div(%x, %root) %b = aten::erf(%a) %c = aten::add(%b, %one)"
               "%d = aten::mul(%x, %c) %y = aten::mul(%d, %half)")));
  };
  CHECK(gelu("1.4142135381698608") == "gelu");
  CHECK(gelu("1.414") == "div erf add mul mul");
}

TEST_CASE("pattern fusion joins a bias to a product that nothing else reads") {
  const std::string linear =
      R"(%w = parameter "w" : f32[4, 5]  %b = parameter "b" : f32[5]  %p = aten::matmul(%x, %w) )";
  CHECK(work_of(pattern_fusion(with_x(linear + "%y = aten::add(%b, %p)"))) == "matmul");
  CHECK(work_of(pattern_fusion(with_x(linear + "%q = aten::add(%b, %p) %y = aten::mul(%p, %q)"))) ==
        "matmul add mul");
}

TEST_CASE("pattern fusion finds a softmax whose masked rows are zeros") {
  const Graph graph = pattern_fusion(
      with_x(number("zero", "0.0") + "%p = aten::softmax(%x) {dim=1, zero_masked=false}"
                                     "%n = aten::isnan(%p) %y = aten::where(%n, %zero, %p)"));
  CHECK(work_of(graph) == "softmax");
  CHECK(count_of(to_text(graph), "zero_masked=true") == 1);
}

}  // namespace
}  // namespace koila
