#include "tools/driver/capture/capture.h"

#include <utility>

#include "compiler/import/torch/exported.h"
#include "runtime/support/fail.h"
#include "tools/driver/compile/flags.h"

namespace koila {
namespace {

/// Replaces the stand-ins. What does not train is state, since a constant could be folded.
void declare_weights(AtenProgram& program, const std::map<std::string, LentWeight>& lent) {
  std::map<std::string, AtenVariable> first;
  std::vector<AtenNode> ties;
  std::size_t spare = SIZE_MAX;  // the reader numbers its variables from 0
  for (AtenWeight& weight : std::exchange(program.weights, {})) {
    if (const auto found = lent.find(weight.name); found != lent.end()) {
      const auto& [name, type, trains, order] = found->second;
      const auto [tied, added] = first.try_emplace(name, weight.variable);
      if (!added) {
        ties.push_back({"prim::Constant", name, {{"value", {tied->second}}}, {weight.variable}});
        continue;
      }
      AtenVariable stored = weight.variable;
      if (!order.empty()) {
        stored = {--spare};
        std::vector<AtenValue> dims;
        dims.reserve(order.size());
        for (const std::int64_t dim : order) dims.push_back({Size(dim)});
        ties.push_back({"aten::permute",
                        name,
                        {{"self", {stored}}, {"dims", list_of(std::move(dims))}},
                        {weight.variable}});
      }
      weight = {stored, name, trains ? Role::parameter : Role::state, {type, {}}};
    }
    program.weights.push_back(std::move(weight));
  }
  program.body.nodes.insert(program.body.nodes.begin(), ties.begin(), ties.end());
}

/// Gives inputs the caller's names, and each free size that of the first axis to have it.
void name_inputs(AtenProgram& program, const std::vector<CapturedInput>& inputs) {
  if (program.inputs.size() != inputs.size()) fail("the captured program lacks some inputs");
  std::map<std::string, std::string> sizes;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    DeclaredInput& input = program.inputs[i];
    input.name = inputs[i].name;
    for (std::size_t axis = 0; axis < input.dims->size(); ++axis) {
      std::string& size = (*input.dims)[axis].name;
      if (size.empty()) continue;
      size = sizes.try_emplace(size, concat(input.name, "_", axis)).first->second;
    }
  }
}

}  // namespace

Compilation compile_capture(const Capture& capture, const CompileOptions& options,
                            const Budget& budget) {
  ImportOptions importing = read_import_options(options);
  for (const auto& [name, type] : capture.inputs) importing.example[name] = type;
  PlanOptions planning = read_plan_options(options);
  planning.model = capture.model;
  planning.budget_bytes = budget.bytes;
  planning.objective.guess_loss = false;
  if (options.optimizer.empty() && budget.relative) planning.optimizer = Optimizer::adam;

  AtenProgram program = read_exported(Archive(capture.archive));
  declare_weights(program, capture.weights);
  name_inputs(program, capture.inputs);
  return {make_plan(import_aten(program, importing), planning), budget};
}

}  // namespace koila
