#include "tools/driver/export/export_onnx.h"

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <climits>
#include <map>
#include <optional>
#include <set>

#include "compiler/import/onnx/weights.h"
#include "runtime/io/checkpoint_names.h"
#include "runtime/io/distinct_files.h"
#include "runtime/io/mapped_file.h"
#include "runtime/io/safetensors.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

namespace fs = std::filesystem;
using onnx::TensorProto;
using CheckpointWeights = std::map<std::string, OnnxWeight>;

// Smaller tensors stay in the model, since ONNX's shape inference cannot read external ones.
constexpr std::size_t kLeastExternalBytes = 1024;
constexpr std::int64_t kExternalAlignment = 4096;

/// The glob that matches only this name.
std::string glob_for(const std::string& name) {
  std::string glob;
  for (const char c : name) glob += {'\\', c};
  return glob;
}

/// The model as a plan has it, with the weights that the importer separated and restored.
struct Imported {
  OnnxModel model;
  CheckpointWeights weights;
};

Imported import_weights(OnnxModel model, const SafetensorsReader& checkpoint) {
  ImportOptions options{.inference = true};
  for (const TensorEntry& entry : checkpoint.entries()) {
    if (!is_optimizer_state(entry.name)) options.train.push_back(glob_for(entry.name));
  }
  // A checkpoint that has the optimiser's own tensors is of the graph as the optimiser left it.
  const auto is_transposed = [&](const OnnxWeight& weight) {
    return !weight.transpose_of.empty() &&
           std::ranges::count(checkpoint.entries(), weight.name, &TensorEntry::name) > 0;
  };
  Imported imported{model};
  std::vector<OnnxWeight> weights = take_weights(imported.model, options).weights;
  if (std::ranges::any_of(weights, is_transposed)) {
    model.signature.outputs.clear();
    imported.model = std::move(model);
    weights = take_weights(imported.model, options).weights;
  }
  for (const OnnxWeight& weight : weights) imported.weights[weight.name] = weight;
  return imported;
}

std::size_t apply_checkpoint(const SafetensorsReader& reader, const fs::path& checkpoint,
                             CheckpointWeights& weights) {
  std::size_t count = 0;
  for (const TensorEntry& entry : reader.entries()) {
    if (is_optimizer_state(entry.name)) continue;
    const auto found = weights.find(entry.name);
    if (found == weights.end() && entry.name.starts_with("loss.")) continue;  // --loss-model's
    if (found == weights.end())
      fail("it has no weight '", entry.name, "', which ", checkpoint.string(), " has");
    auto& [name, tensor, role, transpose_of] = found->second;
    if (!transpose_of.empty())
      fail("'", name, "' is tied to '", transpose_of, "', and cannot be set alone");
    if (const Type type = stored_type(entry.dtype, entry.shape); type != tensor.type) {
      fail("its '", name, "' is ", tensor.type, ", and that of ", checkpoint.string(), " is ",
           type);
    }
    std::vector<std::byte> bytes(entry.bytes);
    reader.read(entry, bytes);
    tensor.data = make_blob(std::move(bytes));
    ++count;
  }
  if (count == 0) fail(checkpoint.string(), " has no weights");
  for (auto& [name, weight] : weights) {
    if (!weight.transpose_of.empty())
      weight.tensor = transposed(weights.at(weight.transpose_of).tensor);
  }
  return count;
}

/// Each node reads the weights that it does in the plan. Identity and Constant nodes that stand for
/// weights become initializers.
void rewire(onnx::GraphProto& graph, const Imported& imported) {
  std::set<std::string> stored;
  for (const TensorProto& tensor : graph.initializer()) stored.insert(tensor.name());
  const auto declare = [&](const std::string& name) {
    const auto found = imported.weights.find(name);
    if (found == imported.weights.end() || !stored.insert(name).second) return;
    TensorProto& tensor = *graph.add_initializer();
    tensor.set_name(name);
    tensor.set_data_type(onnx_code(found->second.tensor.type.dtype));
    for (const Size& size : found->second.tensor.type.shape) tensor.add_dims(*size.constant());
  };
  google::protobuf::RepeatedPtrField<onnx::NodeProto> kept;
  for (const OnnxNode& node : imported.model.graph.nodes) {
    onnx::NodeProto& proto = *graph.mutable_node(static_cast<int>(node.position));
    proto.mutable_input()->Assign(node.inputs.begin(), node.inputs.end());
    std::ranges::for_each(node.inputs, declare);
    kept.Add()->Swap(&proto);
  }
  for (const onnx::NodeProto& replaced : graph.node())
    std::ranges::for_each(replaced.output(), declare);
  graph.mutable_node()->Swap(&kept);
}

bool is_external(const TensorProto& tensor) {
  return tensor.data_location() == TensorProto::EXTERNAL;
}

/// A reference to an external tensor that is not rewritten would lead nowhere from the copy.
void check_self_contained(const google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes) {
  for (const onnx::NodeProto& node : nodes) {
    for (const onnx::AttributeProto& attribute : node.attribute()) {
      if (is_external(attribute.t()) ||
          std::ranges::any_of(attribute.g().initializer(), is_external)) {
        fail("the node ", node.name(),
             " holds external data. Only the main graph's initializers may.");
      }
      check_self_contained(attribute.g().node());
    }
  }
}

std::vector<fs::path> external_files(const onnx::GraphProto& graph, const fs::path& folder) {
  std::vector<fs::path> files;
  for (const TensorProto& tensor : graph.initializer()) {
    for (const auto& entry : tensor.external_data()) {
      if (is_external(tensor) && entry.key() == "location") files.push_back(folder / entry.value());
    }
  }
  return files;
}

void store(std::span<const std::byte> bytes, TensorProto& tensor,
           std::optional<AtomicFile>& external) {
  TensorProto stored;
  stored.set_name(tensor.name());
  stored.set_data_type(tensor.data_type());
  *stored.mutable_dims() = tensor.dims();
  *stored.mutable_metadata_props() = tensor.metadata_props();
  if (external && bytes.size() >= kLeastExternalBytes) {
    external->write(std::string(-external->size() & (kExternalAlignment - 1), '\0'));
    const auto add = [&](const char* key, const std::string& value) {
      auto& entry = *stored.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    };
    stored.set_data_location(TensorProto::EXTERNAL);
    add("location", external->path().filename());
    add("offset", std::to_string(external->size()));
    add("length", std::to_string(bytes.size()));
    external->write(bytes);
  } else {
    stored.mutable_raw_data()->assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  tensor = std::move(stored);
}

}  // namespace

std::size_t export_onnx(const fs::path& model, const fs::path& checkpoint,
                        const fs::path& output) try {
  const auto file = std::make_shared<const MappedFile>(model);
  const std::span<const std::byte> bytes = file->bytes();
  onnx::ModelProto proto;
  if (bytes.size() > INT_MAX ||
      !proto.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) || !proto.has_graph()) {
    fail("it is not an ONNX model, and only those can be written");
  }
  const fs::path folder = fs::absolute(model).parent_path();
  const SafetensorsReader reader(checkpoint);
  Imported imported = import_weights(parse_onnx({bytes, file}, model), reader);
  const std::size_t count = apply_checkpoint(reader, checkpoint, imported.weights);

  onnx::GraphProto& graph = *proto.mutable_graph();
  check_self_contained(graph.node());
  for (const auto& function : proto.functions()) check_self_contained(function.node());
  rewire(graph, imported);
  // Before version 4, each initializer had to be an input too.
  proto.set_ir_version(std::max<std::int64_t>(proto.ir_version(), 4));

  std::vector<fs::path> inputs = external_files(graph, folder);
  const bool has_external = !inputs.empty();
  inputs.insert(inputs.end(), {model, checkpoint});
  check_distinct("-o", output, inputs);
  AtomicFile copy(output);
  std::optional<AtomicFile> external;
  if (has_external) {
    const fs::path path = output.string() + ".data";
    inputs.push_back(output);
    check_distinct("the weights file", path, inputs);
    external.emplace(path);
  }
  for (TensorProto& tensor : *graph.mutable_initializer())
    store(imported.weights.at(tensor.name()).tensor.data.bytes, tensor, external);
  if (proto.ByteSizeLong() > INT_MAX)
    fail("the copy would be over 2 GiB. Save the model with external data first.");
  copy.write(proto.SerializeAsString());
  if (external) external->commit();
  copy.commit();
  return count;
} catch (const Error& error) {
  fail("cannot export ", model.string(), ": ", error.what());
}

}  // namespace koila
