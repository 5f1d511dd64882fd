#include "tests/compiler/import/unit/model_files.h"

#include <onnx/defs/parser.h>

#include "compiler/ir/verify.h"
#include "runtime/support/fail.h"
#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

onnx::ModelProto parse(std::string_view text, std::string_view header) {
  const std::string whole = concat(R"(<ir_version: 9, opset_import: ["" : 18, "own" : 1])",
                                   header.empty() ? "" : ", ", header, ">\n", text);
  onnx::ModelProto model;
  const auto status = onnx::OnnxParser::Parse(model, whole.c_str());
  if (!status.IsOK()) throw std::logic_error(status.ErrorMessage());
  return model;
}

}  // namespace

std::string onnx_bytes(std::string_view text, std::string_view header) {
  return parse(text, header).SerializeAsString();
}

std::string onnx_bytes_with_external(std::string_view text,
                                     const std::map<std::string, std::string>& place) {
  onnx::ModelProto model = parse(text, "");
  onnx::TensorProto& tensor = *model.mutable_graph()->mutable_initializer(0);
  tensor.set_data_location(onnx::TensorProto::EXTERNAL);
  for (const auto& [key, value] : place) {
    auto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
  return model.SerializeAsString();
}

Graph load_bytes(std::string_view bytes, const ImportOptions& options) {
  ScratchFolder folder;
  Graph graph = load_model(folder.write("model", bytes), options);
  try {
    verify(graph);
  } catch (const Error& error) {
    throw std::logic_error(error.what());  // not a refusal
  }
  return graph;
}

std::string refusal_of(std::string_view bytes, const ImportOptions& options) {
  try {
    load_bytes(bytes, options);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::string weights_of(const Graph& graph) {
  std::string text;
  for (const Leaf& leaf : graph.leaves) {
    if (!is_weight(leaf.role)) continue;
    const char* role = leaf.role == Role::parameter ? "parameter "
                       : leaf.role == Role::state   ? "state "
                                                    : "constant ";
    text += concat(text.empty() ? "" : ", ", role, leaf.name);
  }
  return text;
}

std::string output_of(const Graph& graph) { return concat(graph.type(graph.outputs.at(0).value)); }

}  // namespace koila
