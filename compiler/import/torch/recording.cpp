#include "compiler/import/torch/recording.h"

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "compiler/import/torch/aten/program.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

AtenValue recorded_value(const nlohmann::json& value) {
  if (value.is_null()) return {};
  if (value.is_boolean()) return {value.get<bool>()};
  if (value.is_number_integer()) return {Size(value.get<std::int64_t>())};
  if (value.is_string()) return {value.get<std::string>()};
  if (value.contains("variable")) return {AtenVariable{value["variable"].get<std::size_t>()}};
  if (value.is_object())
    return {std::strtod(value.at("float").get<std::string>().c_str(), nullptr)};
  std::vector<AtenValue> items;
  for (const nlohmann::json& item : value) items.push_back(recorded_value(item));
  return list_of(std::move(items));
}

AtenNode recorded_node(const nlohmann::json& fields) {
  AtenNode node{fields.at(0).get<std::string>(), fields.at(1).get<std::string>()};
  for (const nlohmann::json& pair : fields.at(2))
    node.arguments.push_back({pair.at(0).get<std::string>(), recorded_value(pair.at(1))});
  for (const nlohmann::json& id : fields.at(3)) node.results.push_back({id.get<std::size_t>()});
  node.unpacks = fields.at(4).get<bool>();
  if (!fields.at(5).is_null()) node.result_dtype = aten_dtype(fields[5].get<std::int64_t>());
  return node;
}

void declare_recorded(const nlohmann::json& input, AtenProgram& program, ImportOptions& options) {
  const AtenVariable variable{input.at("variable").get<std::size_t>()};
  DeclaredInput declared{input.at("name").get<std::string>(),
                         aten_dtype(input.at("dtype").get<std::int64_t>()),
                         std::vector<DeclaredDim>()};
  Shape shape;
  for (const nlohmann::json& dim : input.at("dims")) {
    const auto symbol = dim.at(0).get<std::string>();
    const auto size = dim.at(1).get<std::int64_t>();
    shape.emplace_back(size);
    declared.dims->push_back(symbol.empty() ? DeclaredDim{size} : DeclaredDim{{}, symbol});
    if (!symbol.empty()) options.dims[symbol] = size;
  }
  if (input.value("weight", false)) {
    program.weights.push_back(
        {variable, declared.name, Role::parameter, {{declared.dtype, shape}}});
    return;
  }
  const nlohmann::json batch = input.value("batch", nlohmann::json());
  options.batch_axes[declared.name] =
      batch.is_null() ? std::nullopt : std::optional(batch.get<int>());
  program.inputs.push_back(std::move(declared));
  program.body.inputs.push_back(variable);
}

}  // namespace

Recording import_recording(std::string_view json) {
  Recording recording;
  AtenProgram program;
  ImportOptions options;
  {
    const auto next_line = [&json] {
      const std::string_view line = json.substr(0, json.find('\n'));
      json.remove_prefix(std::min(line.size() + 1, json.size()));
      return nlohmann::json::parse(line);
    };
    const nlohmann::json root = next_line();
    for (const nlohmann::json& input : root.at("inputs")) {
      declare_recorded(input, program, options);
      recording.inputs.push_back(input["name"].get<std::string>());
    }
    while (!json.empty()) program.body.nodes.push_back(recorded_node(next_line()));
    recording.gradients = root.at("gradients").get<std::size_t>();
    std::vector<AtenValue> results;
    for (const nlohmann::json& output : root.at("outputs")) {
      const char* kind = results.size() < recording.gradients ? "gradient" : "result";
      recording.outputs.push_back(concat(kind, results.size()));
      results.push_back(recorded_value(output));
    }
    program.body.outputs = {list_of(std::move(results), recording.outputs)};
    program.sizes = recorded_value(root.at("sizes"));
  }
  recording.graph = import_aten(program, options, &recording.sizes);
  // What a file's inputs get is of no use here, since each recording is checked.
  std::erase_if(recording.graph.notes,
                [](const std::string& note) { return !note.starts_with("opaque"); });
  return recording;
}

}  // namespace koila
