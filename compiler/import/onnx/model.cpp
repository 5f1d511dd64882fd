#include "compiler/import/onnx/model.h"

#include <onnx/defs/schema.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <set>

#include "compiler/import/context/stack_trace.h"
#include "compiler/import/onnx/repairs.h"
#include "runtime/io/mapped_file.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

namespace fs = std::filesystem;
using onnx::AttributeProto;
using onnx::TensorProto;

constexpr std::array<std::pair<int, DType>, 10> kTypes{{{TensorProto::FLOAT, DType::f32},
                                                        {TensorProto::DOUBLE, DType::f64},
                                                        {TensorProto::FLOAT16, DType::f16},
                                                        {TensorProto::BFLOAT16, DType::bf16},
                                                        {TensorProto::INT64, DType::i64},
                                                        {TensorProto::INT32, DType::i32},
                                                        {TensorProto::INT16, DType::i16},
                                                        {TensorProto::INT8, DType::i8},
                                                        {TensorProto::UINT8, DType::u8},
                                                        {TensorProto::BOOL, DType::boolean}}};

constexpr std::string_view kQuantises =
    "rounds a value that depends on what trains, so no gradient gets back to that";
constexpr std::string_view kTrainAfterQuantising =
    "Pass --inference, or name only later weights with --train";

bool is_standard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

template <class Proto>
std::int64_t opset_of(const Proto& proto) {
  for (const auto& opset : proto.opset_import()) {
    if (is_standard(opset.domain())) return opset.version();
  }
  return 0;
}

template <class Entries>
std::string look_up(const Entries& entries, std::string_view key) {
  for (const auto& entry : entries) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

/// The dynamo exporter names nodes by their operator, and records the module apart.
std::string path_of(const onnx::NodeProto& node) {
  const std::string scopes = look_up(node.metadata_props(), "pkg.torch.onnx.name_scopes");
  const std::size_t end = scopes.rfind("', '");
  const std::size_t start =
      end == std::string::npos || end == 0 ? end : scopes.rfind('\'', end - 1);
  if (start == std::string::npos || start + 1 >= end) return node.name();
  return scopes.substr(start + 1, end - start - 1) + "/" + node.name();
}

std::shared_ptr<const FxCall> call_of(const onnx::NodeProto& node) {
  const auto entry = [&](std::string_view key) { return look_up(node.metadata_props(), key); };
  std::optional<FxCall> call = read_fx_call(entry("pkg.torch.onnx.fx_node"));
  if (!call) return nullptr;
  call->rule = entry("pkg.onnxscript.rewriter.rule_name");
  const std::string stack = entry("pkg.torch.onnx.stack_trace");
  const std::size_t scopes = read_quoted(entry("pkg.torch.onnx.class_hierarchy")).size();
  call->in_inlined_block = ran_in_inlined_block(stack);
  // The last scope is the operator.
  call->in_custom_function = ran_in_custom_function(stack, std::max<std::size_t>(scopes, 1) - 1);
  return std::make_shared<const FxCall>(*std::move(call));
}

/// A size that the user named is listed under the exporter's own symbol, so the order must tell.
void bound_sizes(std::vector<DeclaredInput>& inputs, const std::vector<SizeRange>& ranges) {
  std::vector<std::string> names;
  for (const DeclaredInput& input : inputs) {
    for (const DeclaredDim& dim : input.dims.value_or(std::vector<DeclaredDim>())) {
      if (!dim.name.empty() && std::ranges::count(names, dim.name) == 0) names.push_back(dim.name);
    }
  }
  for (DeclaredInput& input : inputs) {
    if (!input.dims) continue;
    for (DeclaredDim& dim : *input.dims) {
      auto range = std::ranges::find(ranges, dim.name, &SizeRange::symbol);
      if (range == ranges.end() && names.size() == ranges.size())
        range = ranges.begin() + (std::ranges::find(names, dim.name) - names.begin());
      if (range == ranges.end() || dim.name.empty()) continue;
      if (range->least > 1) dim.least = range->least;
      dim.most = range->most;
    }
  }
}

std::optional<Encoding> encoding_of(const TensorProto& proto) {
  const EmulatedType* type = emulated_type(proto.data_type());
  if (type == nullptr) return {};
  return Encoding{type, Shape(proto.dims().begin(), proto.dims().end())};
}

/// An emulated type's bits are integers of its width, or a vector of bytes if it is narrower.
Type type_in_file(const TensorProto& proto) {
  const Ints shape(proto.dims().begin(), proto.dims().end());
  const EmulatedType* type = emulated_type(proto.data_type());
  if (type == nullptr) return stored_type(onnx_dtype(proto.data_type()), shape);
  if (type->bits == 64) return stored_type(DType::i64, shape);
  if (type->bits > 8) return stored_type(type->bits == 32 ? DType::i32 : DType::i16, shape);
  return {DType::u8, {ceil_div(bytes_of(stored_type(DType::u8, shape)), 8 / type->bits)}};
}

class Reader {
 public:
  Reader(std::shared_ptr<const void> owner, fs::path model)
      : owner_(std::move(owner)), model_(std::move(model)), folder_(model_.parent_path()) {}

  OnnxGraph graph(const onnx::GraphProto& proto) {
    if (proto.sparse_initializer_size() > 0) fail("sparse initializers are not supported");
    OnnxGraph graph;
    std::map<std::string, std::string> kinds;
    std::map<std::string, std::string> origins;
    for (const auto* values : {&proto.value_info(), &proto.input()}) {
      for (const auto& value : *values) {
        kinds[value.name()] +=
            look_up(value.metadata_props(), "pkg.torch.export.graph_signature.InputSpec.kind");
        origins[value.name()] +=
            look_up(value.metadata_props(), "pkg.onnxscript.optimizer.folded_from");
      }
    }
    std::set<std::string> given;
    for (const TensorProto& initializer : proto.initializer()) {
      graph.initializers.push_back({initializer.name(), tensor(initializer),
                                    kinds[initializer.name()],
                                    read_quoted(origins[initializer.name()])});
      given.insert(initializer.name());
      if (const auto encoding = encoding_of(initializer))
        graph.encodings[initializer.name()] = *encoding;
    }
    for (const auto& input : proto.input()) {
      if (!given.contains(input.name())) graph.inputs.push_back(input.name());
    }
    for (const auto& output : proto.output()) graph.outputs.push_back(output.name());
    add_nodes(proto, graph);
    return graph;
  }

  OnnxGraph function(const onnx::FunctionProto& proto) {
    OnnxGraph graph{{proto.input().begin(), proto.input().end()},
                    {proto.output().begin(), proto.output().end()}};
    add_nodes(proto, graph);
    for (const auto& each : proto.attribute_proto()) graph.defaults.push_back(attribute(each));
    graph.opset = opset_of(proto);
    return graph;
  }

  OnnxAttribute attribute(const AttributeProto& proto) {
    OnnxAttribute result{proto.name(), proto.ref_attr_name(), {}};
    auto& value = result.value;
    if (!result.reference.empty()) return result;
    switch (proto.type()) {
      case AttributeProto::INT:
        value = std::int64_t{proto.i()};
        break;
      case AttributeProto::FLOAT:
        value = double{proto.f()};
        break;
      case AttributeProto::STRING:
        value = proto.s();
        break;
      case AttributeProto::INTS:
        value = Ints(proto.ints().begin(), proto.ints().end());
        break;
      case AttributeProto::FLOATS:
        value = std::vector<double>(proto.floats().begin(), proto.floats().end());
        break;
      case AttributeProto::STRINGS:
        value = std::vector<std::string>(proto.strings().begin(), proto.strings().end());
        break;
      case AttributeProto::TENSOR:
        value = tensor(proto.t());
        if (const auto encoding = encoding_of(proto.t()))
          value = EncodedTensor{std::get<StoredTensor>(value), *encoding};
        break;
      case AttributeProto::GRAPH:
        value = std::make_shared<const OnnxGraph>(graph(proto.g()));
        break;
      default:
        break;
    }
    return result;
  }

 private:
  template <class Proto>
  void add_nodes(const Proto& proto, OnnxGraph& graph) {
    for (const auto& each : proto.node()) {
      graph.nodes.push_back(node(each));
      graph.nodes.back().position = graph.nodes.size() - 1;
    }
    repair_from_records(graph);
  }

  OnnxNode node(const onnx::NodeProto& proto) {
    OnnxNode node{
        path_of(proto),
        is_standard(proto.domain()) ? "" : proto.domain(),
        proto.overload().empty() ? proto.op_type() : proto.op_type() + "." + proto.overload(),
        {proto.input().begin(), proto.input().end()},
        {proto.output().begin(), proto.output().end()}};
    if (node.name.empty()) node.name = node.outputs.empty() ? node.op : node.outputs[0];
    node.call = call_of(proto);
    if (node.op == "QuantizeLinear" || node.op.starts_with("DynamicQuantize"))
      node.doubt = {kQuantises, kTrainAfterQuantising, {0}, true};
    for (const auto& each : proto.attribute()) node.attributes.push_back(attribute(each));
    return node;
  }

  StoredTensor tensor(const TensorProto& proto) try {
    const Type type = type_in_file(proto);
    const std::int64_t bytes = *bytes_of(type).constant();
    const Blob data = proto.data_location() == TensorProto::EXTERNAL ? external(proto, bytes)
                                                                     : internal(proto, type.dtype);
    if (std::ssize(data.bytes) != bytes) {
      fail(type, " takes ", bytes, " bytes, and the file holds ", data.bytes.size());
    }
    return {type, data};
  } catch (const Error& error) {
    fail("the tensor '", proto.name(), "': ", error.what());
  }

  [[nodiscard]] Blob internal(const TensorProto& proto, DType dtype) const {
    const auto view = [&](const auto& field) {
      return Blob{std::as_bytes(std::span(field.data(), field.size())), owner_};
    };
    if (proto.has_raw_data()) return view(proto.raw_data());
    if (dtype == DType::f32) return view(proto.float_data());
    if (dtype == DType::f64) return view(proto.double_data());
    if (proto.data_type() == TensorProto::INT64) return view(proto.int64_data());
    // Every other type is held in the low bytes of an int32 or a uint64.
    const std::size_t width = element_bytes(dtype);
    const auto low_bytes = [&](const auto& field) {
      std::vector<std::byte> packed(field.size() * width);
      for (int i = 0; i < field.size(); ++i) std::memcpy(&packed[i * width], &field[i], width);
      return make_blob(std::move(packed));
    };
    const bool is_wide = dtype == DType::i64 || proto.data_type() == TensorProto::UINT32;
    return is_wide ? low_bytes(proto.uint64_data()) : low_bytes(proto.int32_data());
  }

  Blob external(const TensorProto& proto, std::int64_t bytes) {
    const std::string location = look_up(proto.external_data(), "location");
    std::shared_ptr<const MappedFile>& file = files_[location];
    if (!file) file = std::make_shared<const MappedFile>(locate(location));
    const auto number = [&](std::string_view key, std::int64_t absent) {
      const std::string text = look_up(proto.external_data(), key);
      if (text.size() > 18 || text.find_first_not_of("0123456789") != std::string::npos) {
        fail("its ", key, " in ", location, " is '", text, "'");
      }
      return text.empty() ? absent : std::stoll(text);
    };
    const std::int64_t offset = number("offset", 0);
    const std::int64_t length = number("length", bytes);
    if (length > std::ssize(file->bytes()) - offset) {
      fail("the weights file ", location, " is cut short: it has ", file->bytes().size(),
           " bytes, and this tensor is ", length, " bytes from ", offset, " on. Copy it again");
    }
    return {file->bytes().subspan(offset, length), file};
  }

  [[nodiscard]] fs::path locate(const std::string& location) const {
    const auto is_inside = [](const fs::path& path, const fs::path& folder) {
      const fs::path way = path.lexically_relative(folder);
      return !way.empty() && *way.begin() != "..";
    };
    std::error_code error;
    const fs::path path = (folder_ / location).lexically_normal();
    if (is_inside(path, folder_)) {
      if (!fs::is_regular_file(path, error)) {
        fail("its elements are in the file '", location, "', which is missing: copy it to ",
             folder_.string(), ", beside the model");
      }
      // In a download cache, the model and its weights are both links into one other folder.
      const fs::path real = fs::canonical(path, error);
      if (is_inside(real, fs::canonical(folder_, error)) ||
          real.parent_path() == fs::canonical(model_, error).parent_path()) {
        return path;
      }
    }
    fail("its elements are in '", location, "', which is outside the model's folder. ",
         "Put the file itself, and not a link to it, beside the model");
  }

  std::shared_ptr<const void> owner_;
  fs::path model_;
  fs::path folder_;
  std::map<std::string, std::shared_ptr<const MappedFile>> files_;
};

DeclaredInput declare(const onnx::ValueInfoProto& value) try {
  if (!value.type().has_tensor_type()) fail("only tensors are supported");
  const auto& type = value.type().tensor_type();
  const EmulatedType* emulated = emulated_type(type.elem_type());
  DeclaredInput input{
      value.name(), emulated != nullptr ? emulated->carrier : onnx_dtype(type.elem_type()), {}};
  if (!type.has_shape()) return input;
  input.dims.emplace();
  for (const auto& dim : type.shape().dim()) {
    DeclaredDim& declared = input.dims->emplace_back();
    declared.least = 0;
    if (dim.has_dim_value() && dim.dim_value() >= 0) declared.size = dim.dim_value();
    if (dim.dim_param() != "?" && dim.dim_param() != "None") declared.name = dim.dim_param();
  }
  return input;
} catch (const Error& error) {
  fail("the input '", value.name(), "': ", error.what());
}

void write_attribute(const OnnxAttribute& attribute, AttributeProto& proto) {
  proto.set_name(attribute.name);
  if (const auto* integer = std::get_if<std::int64_t>(&attribute.value)) {
    proto.set_type(AttributeProto::INT);
    proto.set_i(*integer);
  } else if (const auto* number = std::get_if<double>(&attribute.value)) {
    proto.set_type(AttributeProto::FLOAT);
    proto.set_f(static_cast<float>(*number));
  } else if (const auto* text = std::get_if<std::string>(&attribute.value)) {
    proto.set_type(AttributeProto::STRING);
    proto.set_s(*text);
  } else if (const auto* integers = std::get_if<Ints>(&attribute.value)) {
    proto.set_type(AttributeProto::INTS);
    for (const std::int64_t each : *integers) proto.add_ints(each);
  } else {
    fail("the attribute '", attribute.name, "' is of the wrong kind");
  }
}

onnx::TypeProto write_type(const Type& type) {
  onnx::TypeProto proto;
  auto& tensor = *proto.mutable_tensor_type();
  tensor.set_elem_type(onnx_code(type.dtype));
  tensor.mutable_shape();
  for (const Size& size : type.shape) {
    auto& dim = *tensor.mutable_shape()->add_dim();
    if (size.constant()) dim.set_dim_value(*size.constant());
  }
  return proto;
}

/// True if none of ONNX's own operators in the graph changed between this opset and kOldestOpset.
bool means_the_same(const onnx::GraphProto& graph, std::int64_t opset) {
  return std::ranges::all_of(graph.node(), [&](const onnx::NodeProto& node) {
    const auto* schema = onnx::OpSchemaRegistry::Schema(node.op_type(), kOldestOpset);
    return !is_standard(node.domain()) ||
           (schema != nullptr && schema->SinceVersion() <= opset &&
            std::ranges::none_of(node.attribute(), &AttributeProto::has_g));
  });
}

/// A body is kept for each opset in which the operators that it uses changed.
std::optional<int> latest_up_to(const std::vector<int>& versions, std::int64_t opset) {
  const auto after = std::ranges::upper_bound(versions, opset);
  if (versions.empty()) return {};
  return after == versions.begin() ? versions[0] : *std::prev(after);
}

}  // namespace

std::string full_name(const OnnxNode& node) {
  return node.domain.empty() ? node.op : node.domain + "::" + node.op;
}

DType onnx_dtype(std::int64_t code) {
  const auto* found = std::ranges::find(kTypes, code, &std::pair<int, DType>::first);
  if (found != kTypes.end()) return found->second;
  const bool named = code >= 0 && code <= TensorProto::DataType_MAX;
  fail("the element type ",
       named ? TensorProto::DataType_Name(static_cast<int>(code)) : concat(code),
       " is not supported");
}

int onnx_code(DType dtype) {
  return std::ranges::find(kTypes, dtype, &std::pair<int, DType>::second)->first;
}

OnnxModel parse_onnx(const Blob& file, const fs::path& path) {
  if (file.bytes.size() > INT_MAX) {
    fail("an ONNX file cannot be over 2 GiB: export it with its weights as external data");
  }
  const auto proto = std::make_shared<onnx::ModelProto>();
  if (!proto->ParseFromArray(file.bytes.data(), static_cast<int>(file.bytes.size())) ||
      !proto->has_graph() || proto->opset_import_size() == 0) {
    fail("it starts like an ONNX model, but is cut short or damaged. Download or export it again");
  }
  OnnxModel model{proto->producer_name()};
  Reader reader(proto, fs::absolute(path).lexically_normal());
  model.graph = reader.graph(proto->graph());
  model.graph.opset = opset_of(*proto);
  if (model.graph.opset < kOldestOpset && means_the_same(proto->graph(), model.graph.opset))
    model.graph.opset = kOldestOpset;
  const auto is_recorded = [](const onnx::NodeProto& node) {
    return node.metadata_props_size() > 0;
  };
  if (model.is_from_pytorch() && std::ranges::none_of(proto->graph().node(), is_recorded))
    repair_from_patterns(model.graph);
  for (const auto& input : proto->graph().input()) {
    if (std::ranges::count(model.graph.inputs, input.name()) == 0) continue;
    model.inputs.push_back(declare(input));
    if (const EmulatedType* type = emulated_type(input.type().tensor_type().elem_type()))
      model.graph.encodings[input.name()] = {type};
    const std::string first = look_up(input.metadata_props(), "pkg.torch.onnx.original_node_name");
    model.input_placeholders[input.name()] = first.empty() ? input.name() : first;
  }
  const auto entry = [&](const std::string& key) {
    return look_up(proto->graph().metadata_props(), "pkg.torch.export.ExportedProgram." + key);
  };
  model.signature = read_fx_signature(entry("graph_signature"));
  bound_sizes(model.inputs, read_size_ranges(entry("range_constraints")));
  for (const auto& output : proto->graph().output()) {
    if (output.type().tensor_type().shape().dim_size() == 0)
      model.scalar_outputs.push_back(output.name());
  }
  for (const auto& function : proto->functions()) {
    const std::string overload = function.overload().empty() ? "" : "." + function.overload();
    model.functions[full_name({"", function.domain(), function.name() + overload})] =
        reader.function(function);
  }
  return model;
}

std::vector<std::string> standard_functions() {
  std::vector<std::string> names;
  for (const onnx::OpSchema& schema : onnx::OpSchemaRegistry::get_all_schemas()) {
    if (schema.domain().empty() && (schema.HasFunction() || schema.HasContextDependentFunction())) {
      names.push_back(schema.Name());
    }
  }
  std::ranges::sort(names);
  return names;
}

std::optional<OnnxGraph> standard_function(const OnnxNode& node, std::int64_t opset,
                                           const std::vector<std::optional<Type>>& inputs) {
  const auto* schema =
      onnx::OpSchemaRegistry::Schema(node.op, static_cast<int>(opset), node.domain);
  if (schema == nullptr) return {};
  onnx::NodeProto call;
  call.set_op_type(node.op);
  for (const std::string& input : node.inputs) call.add_input(input);
  for (const std::string& output : node.outputs) call.add_output(output);
  for (const OnnxAttribute& each : node.attributes) write_attribute(each, *call.add_attribute());
  std::vector<onnx::TypeProto> types;
  types.reserve(inputs.size());
  for (const auto& type : inputs) types.push_back(type ? write_type(*type) : onnx::TypeProto());

  const auto body = std::make_shared<onnx::FunctionProto>();
  const auto dependent = latest_up_to(schema->context_dependent_function_opset_versions(), opset);
  const auto version =
      dependent ? dependent : latest_up_to(schema->function_opset_versions(), opset);
  try {
    schema->Verify(call);
    if (dependent) {
      const onnx::FunctionBodyBuildContextImpl context(call, types);
      if (!schema->BuildContextDependentFunction(context, *body, *version)) return {};
    } else if (version) {
      *body = *schema->GetFunction(*version);
    } else {
      return {};
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }
  Reader reader(body, {});
  OnnxGraph graph = reader.function(*body);
  graph.opset = *version;
  for (const auto& [name, attribute] : schema->attributes()) {
    if (attribute.default_value.has_type()) {
      graph.defaults.push_back(reader.attribute(attribute.default_value));
      graph.defaults.back().name = name;
    }
  }
  return graph;
}

}  // namespace koila
