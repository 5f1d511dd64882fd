#pragma once

// An ONNX file as plain data, so that one source file knows protobuf.

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "compiler/import/context/inputs.h"
#include "compiler/import/onnx/emulated.h"
#include "compiler/import/onnx/records.h"

namespace koila {

constexpr std::int64_t kOldestOpset = 7;
constexpr std::int64_t kNewestOpset = 27;

struct OnnxGraph;

/// A tensor of an emulated type.
struct EncodedTensor {
  StoredTensor bits;
  Encoding encoding;
};

struct OnnxAttribute {
  std::string name;
  std::string reference;  // in a function's body: the attribute of the caller that it stands for
  /// std::monostate is a kind that no supported operator has.
  std::variant<std::monostate, std::int64_t, double, std::string, Ints, std::vector<double>,
               std::vector<std::string>, StoredTensor, EncodedTensor,
               std::shared_ptr<const OnnxGraph>>
      value;
};

/// How the module differed from what a node says.
struct OnnxRepair {
  std::vector<std::size_t> detached;        // inputs that got no gradient
  std::optional<std::int64_t> padding_row;  // of a Gather: it got no gradient
  bool picks_one = false;   // a ReduceMax was max(dim), whose ties do not share the gradient
  bool mask_hides = false;  // an Add's mask has the lowest number for minus infinity
  bool zeroes_hidden_rows = false;  // a Softmax gave zeros for a row of minus infinity
};

/// Why a node's gradient may not be the module's. It matters only if a gradient passes there.
struct OnnxDoubt {
  std::string_view cause;  // follows the node's name; empty if there is no doubt
  std::string_view remedy;
  std::vector<std::size_t> inputs;  // empty for all
  bool blocks = false;  // no gradient passes, so it matters if anything before it trains
};

constexpr std::string_view kSaveAsPt2 = "Save the model with torch.export.save, which keeps that";
constexpr std::string_view kExportUnoptimised = "Export it with optimize=False";

struct OnnxNode {
  std::string name;
  std::string domain;  // empty for ONNX's own operators
  std::string op;
  std::vector<std::string> inputs;  // an empty name is an absent input
  std::vector<std::string> outputs;
  std::vector<OnnxAttribute> attributes;
  std::size_t position = 0;            // among the file's nodes
  std::shared_ptr<const FxCall> call;  // the dynamo exporter's record
  OnnxRepair repair;
  OnnxDoubt doubt;
};

struct OnnxInitializer {
  std::string name;
  StoredTensor tensor;
  std::string kind;  // PyTorch's mark, if any: PARAMETER, BUFFER or CONSTANT_TENSOR
  std::vector<std::string> folded_from;  // what the dynamo exporter computed it from
};

/// A graph, or the body of a function.
struct OnnxGraph {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<OnnxInitializer> initializers;
  std::vector<OnnxNode> nodes;
  std::vector<OnnxAttribute> defaults;        // of a function's attributes
  std::int64_t opset = 0;                     // 0: that of the graph around it
  std::map<std::string, Encoding> encodings;  // of the inputs and initializers that are emulated
};

struct OnnxModel {
  std::string producer;
  std::vector<DeclaredInput> inputs;  // without those that have an initializer
  OnnxGraph graph;
  std::vector<std::string> scalar_outputs;     // or of a rank that the file does not give
  std::map<std::string, OnnxGraph> functions;  // by full_name
  FxSignature signature;                       // from the dynamo exporter
  std::map<std::string, std::string> input_placeholders;  // what its records call each input

  [[nodiscard]] bool is_from_pytorch() const { return producer == "pytorch"; }
};

/// "Relu", or with a domain, "com.microsoft::Gelu".
std::string full_name(const OnnxNode& node);

/// Throws Error for a type that Koila lacks.
DType onnx_dtype(std::int64_t code);
int onnx_code(DType dtype);

/// Weights that are in other files are mapped from the folder of `path`, and cannot be outside it.
OnnxModel parse_onnx(const Blob& file, const std::filesystem::path& path);

/// The operators that the standard defines in terms of others.
std::vector<std::string> standard_functions();
/// That definition, for this node and these inputs.
std::optional<OnnxGraph> standard_function(const OnnxNode& node, std::int64_t opset,
                                           const std::vector<std::optional<Type>>& inputs);

}  // namespace koila
