#include "compiler/ir/text.h"

#include <doctest/doctest.h>

#include "compiler/ir/builder.h"
#include "compiler/ir/verify.h"
#include "compiler/ops/math.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

TEST_CASE("the text form reads back, odd names too") {
  const std::string text = R"(dim N = 7
guard [2, N] <= at "norm"
%0 = input "x \22\0a" : f32[N, 3] batch_axis 0
%1 = parameter "w" : f32[3, 4] alias "tied" reached_by "y"
%2 = aten::matmul(%0, %1) : f32[N, 4] at "/head"
%3, %4 = aten::split(%2) {dim=1, lengths=[1, 3]} : f32[N, 1], f32[N, 3]
%5 = aten::full() {dtype=f32, shape=[], value=(2*N)} : f32[]
%6 = aten::full() {dtype=f64, shape=[], value=-inf} : f64[]
%7 = aten::exp(%4) {a={operand, none, {1.5, (N)}, {}, i64[N]}} : f32[N, 3] at "/e" pinned
output "y" = %4
)";
  CHECK(to_text(parse_graph(text)) == text);
}

TEST_CASE("an error names the line, the operator and the shapes") {
  CHECK_THROWS_WITH(
      parse_graph("%x = input \"x\" : f32[2, 3]\n%y = aten::matmul(%x, %x) at \"/fc\""),
      "line 2: aten::matmul(f32[2, 3], f32[2, 3]) at /fc: the sizes 3 and 2 differ");
  CHECK_THROWS_WITH(parse_graph("%y = aten::exp(%x)"), "line 1: %x is not defined");
  CHECK_THROWS_AS(parse_graph("%x = input \"x"), Error);
}

TEST_CASE("operators that force two symbols equal say so") {
  Graph graph{.hints = {{"N", 7}, {"M", 7}}};
  Builder builder(graph);
  const Expr a = builder.leaf(Role::input, "a", {DType::f32, {Symbol("N")}});
  const Expr b = builder.leaf(Role::input, "b", {DType::f32, {Symbol("M")}});
  CHECK_THROWS_WITH_AS(builder.node("aten::add", {a, b}), "the size M must equal N", SymbolIsFixed);
}

TEST_CASE("what is assumed from a hint becomes a guard") {
  Graph graph{.hints = {{"T", 128}}};
  Builder builder(graph);
  CHECK(builder.assume_at_most(1, Symbol("T")));
  CHECK(graph.guards.empty());
  CHECK(builder.assume_at_most(Symbol("T"), 512));
  CHECK(to_text(graph) == "dim T = 128\nguard [T, 512] <= at \"\"\n");
}

TEST_CASE("taking more than a symbolic size may have is guarded") {
  Graph graph{.hints = {{"N", 7}}};
  Builder builder(graph);
  const Expr x = builder.leaf(Role::input, "x", {DType::f32, {Symbol("N")}});
  topk(x, 0, 4, true);
  narrow(x, 0, 2, 3);
  REQUIRE(graph.guards.size() == 2);
  CHECK(graph.guards[0].left == 4);
  CHECK(graph.guards[1].left == 5);
  CHECK_THROWS_WITH(topk(x, 0, 8, true), doctest::Contains("the best 8 of only 7"));
}

TEST_CASE("the verifier finds a use before its definition, and a wrong type") {
  const Graph good =
      parse_graph(R"(%x = input "x" : f32[2]  %y = aten::exp(%x)  %z = aten::exp(%y))");
  CHECK_NOTHROW(verify(good));
  Graph swapped = good;
  std::swap(swapped.nodes[0], swapped.nodes[1]);
  CHECK_THROWS_AS(verify(swapped), Error);
  Graph mistyped = good;
  mistyped.types.back().shape = {3};
  CHECK_THROWS_AS(verify(mistyped), Error);
}

}  // namespace
}  // namespace koila
