// From a model to the graph of its step: objective, differentiate, split_accumulation and
// attach_loss.

#include <doctest/doctest.h>

#include "passes/transform/attach_loss.h"
#include "tests/passes/inspection.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

constexpr std::string_view kTied = R"(dim N = 8
  %x = input "x" : f32[N, 4] batch_axis 0
  %w = parameter "net.w" : f32[4, 4] alias "head.w"
  %b = parameter "net.b" : f32[4]
  %spare = parameter "spare" : f32[4]
  %h = aten::matmul(%x, %w, %b)
  %t = aten::permute(%w) {dims=[1, 0]}
  %y = aten::matmul(%h, %t)
  %s = aten::sum(%y) {dims=[0, 1]}
  %total = aten::reshape(%s) {shape=[]}
  %minus = aten::neg(%total)
)";

Graph step_of(const std::string& outputs, const Objective& objective = {}) {
  return make_step(parse_graph(std::string(kTied) + outputs), {.objective = objective});
}

std::string names_with(const Graph& graph, Role role) {
  std::string names;
  for (const Leaf& leaf : graph.leaves) names += leaf.role == role ? leaf.name + ";" : "";
  return names;
}

constexpr const char* kLoss = R"(output "anything" = %total)";

TEST_CASE("each use of a tied weight adds into one accumulator") {
  const Graph step = step_of(kLoss);
  CHECK(work_of(step) == "matmul matmul sum store matmul store matmul matmul store sum store");
  CHECK(names_with(step, Role::gradient) == "net.w;net.b;");
  CHECK(step.notes ==
        std::vector<std::string>{"'spare' cannot change the result, and will not train"});
}

TEST_CASE("globs choose what trains, by any of a weight's names") {
  CHECK(names_with(step_of(kLoss, {.freeze = {"head.*"}}), Role::gradient) == "net.b;");
  CHECK(names_with(step_of(kLoss, {.train = {"*.w"}}), Role::gradient) == "net.w;");
  CHECK(names_with(step_of(kLoss, {.grad_inputs = {"x"}, .freeze = {"*"}}), Role::input_gradient) ==
        "x;");
  CHECK_THROWS_WITH(step_of(kLoss, {.train = {"*lora*"}}),
                    doctest::Contains("'*lora*' matches no parameter"));
  CHECK_THROWS_WITH(step_of(kLoss, {.grad_inputs = {"z"}}),
                    doctest::Contains("no floating-point input 'z'"));
}

TEST_CASE("the loss is never guessed") {
  const std::string two = R"(output "a" = %total  output "b" = %minus  output "y" = %y)";
  CHECK_THROWS_WITH(step_of(two), doctest::Contains("'a', 'b'. Choose with --loss-output"));
  const Graph step = step_of(two, {.loss_outputs = {{"a", 1}, {"b", 0.5}}, .outputs = {"b"}});
  CHECK(names_with(step, Role::loss) == "loss;");
  CHECK(names_with(step, Role::output) == "b;");
  CHECK(
      names_with(step_of(R"(output "loss" = %total  output "b" = %minus)"), Role::output).empty());
}

TEST_CASE("with no scalar output the loss is the caller's, or is appended") {
  const std::string y = R"(output "y" = %y)";
  CHECK(count_of(work_of(step_of(y)), "pause") == 1);
  CHECK(work_of(step_of(y, {.inference = true})) == "matmul matmul store");
  for (const Loss loss : {Loss::cross_entropy, Loss::mse, Loss::l1, Loss::bce}) {
    const Graph step = step_of(y, {.loss = loss});
    CHECK(count_of(work_of(step), "pause") == 0);
    CHECK(names_with(step, Role::input) == "x;target;");
  }
}

TEST_CASE("a loss model is joined at the model's sizes") {
  const Graph loss = parse_graph(R"(dim rows = 2
    %p = input "prediction" : f32[rows, 4] batch_axis 0
    %t = input "truth" : f32[rows, 4] batch_axis 0
    %d = aten::sub(%p, %t)
    %flat = aten::reshape(%d) {shape=[4*rows]}
    %s = aten::sum(%flat) {dims=[0]}
    output "output" = %s)");
  const Graph joined = attach_loss(parse_graph(std::string(kTied) + R"(output "y" = %y)"), loss);
  CHECK(count_of(to_text(joined), R"(input "truth" : f32[N, 4] batch_axis 0)") == 1);
  CHECK(count_of(to_text(joined), "rows") == 0);
  CHECK(joined.outputs.back().name == "loss");
  CHECK_THROWS_WITH(attach_loss(parse_graph(std::string(kTied) + kLoss), loss),
                    doctest::Contains("'prediction' is f32[rows, 4]"));
}

}  // namespace
}  // namespace koila
