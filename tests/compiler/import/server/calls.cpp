#include "tests/compiler/import/server/calls.h"

#include "compiler/import/torch/aten/program.h"
#include "passes/pipeline.h"
#include "runtime/api/run_plan.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Json = nlohmann::json;

AtenValue value_in(const Json& json) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return {json.get<bool>()};
  if (json.is_number()) return {Size(json.get<std::int64_t>())};
  if (json.is_string()) return {json.get<std::string>()};
  if (json.contains("variable")) return {AtenVariable{json.at("variable")}};
  if (json.contains("float")) return {std::stod(json.at("float").get<std::string>())};
  std::vector<AtenValue> items;
  for (const Json& item : json) items.push_back(value_in(item));
  return list_of(std::move(items));
}

AtenProgram program_in(const Json& request) {
  AtenProgram program;
  for (const Json& input : request.at("inputs")) {
    std::vector<DeclaredDim> dims;
    for (const Json& size : input.at("shape")) dims.push_back({.size = size.get<std::int64_t>()});
    program.inputs.push_back(
        {.name = input.at("name"), .dtype = aten_dtype(input.at("dtype")), .dims = dims});
    program.body.inputs.push_back({input.at("variable")});
  }
  for (const Json& call : request.at("calls")) {
    AtenNode node{.op = call.at("op"), .source = "call", .unpacks = call.at("unpacks")};
    for (const Json& argument : call.at("arguments"))
      node.arguments.push_back({argument.at(0), value_in(argument.at(1))});
    for (const Json& result : call.at("results")) node.results.push_back({result});
    program.body.nodes.push_back(std::move(node));
  }
  std::vector<AtenValue> outputs;
  std::vector<std::string> names;
  for (const auto& [name, value] : request.at("outputs").items()) {
    outputs.push_back(value_in(value));
    names.push_back(name);
  }
  program.body.outputs = {list_of(std::move(outputs), std::move(names))};
  return program;
}

Runner runner_for(const Json& request) {
  const AtenProgram program = program_in(request);
  ImportOptions importing;
  for (const DeclaredInput& input : program.inputs) importing.batch_axes[input.name] = {};
  Graph graph = import_aten(program, importing);

  PlanOptions planning{.model = "calls", .budget_bytes = std::int64_t{4} << 30};
  planning.objective.grad_inputs = request.at("grad_inputs");
  planning.objective.inference = planning.objective.grad_inputs.empty();
  planning.objective.guess_loss = false;
  planning.unchunked = !request.at("chunked").get<bool>();
  if (!planning.unchunked) {
    planning.max_chunk = 2;
    if (!program.inputs.empty() && !program.inputs[0].dims->empty()) graph.leaves[0].batch_axis = 0;
  }
  Compiled compiled = make_plan(std::move(graph), planning);
  if (!compiled.weights.empty()) fail("a list of calls has no weights");
  return Runner(make_engine(std::move(compiled.plan), weights_from(NamedTensors())));
}

}  // namespace

NamedTensors run_calls(const Json& request, const NamedTensors& tensors) {
  Runner runner = runner_for(request);
  NamedTensors results;
  for (int run = 0; run < request.at("runs"); ++run) {
    const std::string prefix = concat(run, "/");
    NamedTensors inputs;
    for (const auto& [name, tensor] : tensors) {
      if (name.starts_with(prefix)) inputs[name.substr(prefix.size())] = tensor;
    }
    for (const auto& [name, tensor] : run_step(runner, inputs).tensors)
      results[prefix + name] = tensor;
  }
  return results;
}

}  // namespace koila
