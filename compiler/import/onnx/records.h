#pragma once

// The metadata of PyTorch's dynamo exporter, which describes the program that it was given.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace koila {

/// The call of the FX graph that an ONNX node came from. One call may have become several nodes.
struct FxCall {
  std::string name;
  std::string op;                       // "linear", or with an overload, "max.dim"
  std::vector<std::string> arguments;   // the positional ones, as printed: "%x", "[4]", "None"
  std::vector<std::string> references;  // every value that it reads, once for each use
  std::string rule;                     // the optimiser's rule that made the node, if one did
  bool in_inlined_block = false;
  bool in_custom_function = false;

  /// Empty if it was left out.
  [[nodiscard]] std::string_view argument(std::size_t i) const {
    return i < arguments.size() ? std::string_view(arguments[i]) : std::string_view();
  }
  /// The name of the value that an argument is, or empty.
  [[nodiscard]] std::string reference(std::size_t i) const {
    return std::string(argument(i).starts_with('%') ? argument(i).substr(1) : "");
  }
  [[nodiscard]] std::optional<double> number(std::size_t i) const;
};

/// From "%y : [num_users=1] = call_function[target=torch.ops.aten.relu.default](args = (%x,),
/// ...)".
std::optional<FxCall> read_fx_call(std::string_view text);

/// A weight of the module.
struct FxWeight {
  std::string name;  // as in the state_dict
  std::string kind;  // PARAMETER, BUFFER or CONSTANT_TENSOR
};

struct FxSignature {
  std::map<std::string, FxWeight> weights;     // by the names that calls know them by
  std::map<std::string, std::string> updates;  // each buffer that forward writes, and its new value
  std::vector<std::string> outputs;
};

FxSignature read_fx_signature(std::string_view text);

struct SizeRange {
  std::string symbol;
  std::optional<std::int64_t> least;
  std::optional<std::int64_t> most;
};

/// From "{s0: VR[0, 20], s1: VR[2, int_oo]}".
std::vector<SizeRange> read_size_ranges(std::string_view text);

/// From "['a', 'b']".
std::vector<std::string> read_quoted(std::string_view text);

}  // namespace koila
