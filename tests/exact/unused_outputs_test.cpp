#include <doctest/doctest.h>

#include <random>

#include "compiler/ir/text.h"
#include "compiler/ops/math.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/random_graph.h"
#include "tests/exact/reference.h"

namespace koila {
namespace {

/// The floating values that grow with the batch.
std::vector<ValueId> activations_of(const Graph& graph) {
  std::vector<ValueId> values;
  for (const Node& node : graph.nodes) {
    const Type& type = graph.type(node.results[0]);
    if (is_floating(type.dtype) && type.shape.size() > 1 && !product(type.shape).constant())
      values.push_back(node.results[0]);
  }
  return values;
}

TEST_CASE("outputs with no gradient change no other, wherever they branch off") {
  int left_out = 0;
  for (std::uint32_t seed = 0; seed < 12; ++seed) {
    Graph used = random_graph(seed, DType::f64);
    std::mt19937 random(seed);
    const std::vector<ValueId> values = activations_of(used);
    const auto any = [&] { return values.at(random() % values.size()); };
    used.outputs = {{"a", any()}, {"b", any()}};

    Graph all = used;
    Builder builder(all);
    for (const char* name : {"c", "d", "e"}) {
      const Expr x = builder[any()];
      const auto place = all.outputs.begin() + static_cast<int>(random() % all.outputs.size());
      all.outputs.insert(place, {name, sqrt(x - detach(x)).id});  // its derivative is infinite
    }
    INFO("seed ", seed, "\n", to_text(all));

    NamedTensors leaves = random_leaves(used, seed);
    const NamedTensors wanted = reference_step(used, leaves, true);
    PlanOptions options = options_for(all, true);
    options.max_chunk = 3;
    const Plan plan = make_plan(all, options).plan;
    checked_run(plan, all, leaves, wanted, 1e-9, options.budget_bytes);
    const NamedTensors actual = checked_run(plan, all, leaves, wanted, 1e-9).tensors;
    for (const Buffer& buffer : plan.main.buffers) {
      if (buffer.role != Role::gradient && buffer.role != Role::input_gradient) continue;
      CHECK(actual.contains("grad/" + buffer.name) == wanted.contains("grad/" + buffer.name));
      left_out += actual.contains("grad/" + buffer.name) ? 0 : 1;
    }
  }
  CHECK(left_out > 0);
}

}  // namespace
}  // namespace koila
