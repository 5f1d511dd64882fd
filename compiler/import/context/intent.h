#pragma once

// What the user means to train, and where gradients will therefore flow. A file that has lost
// something is refused only if the step needs what was lost.

#include <string>
#include <string_view>
#include <vector>

#include "compiler/import/load_model.h"
#include "koila/error.h"

namespace koila {

/// The file can be read, and may not mean what the module did. Reading it another way cannot help.
class IntentError : public Error {
 public:
  using Error::Error;
};

/// Throws IntentError with the cause, what to do, and the flag that accepts the file as it is.
[[noreturn]] void refuse_to_train(std::string_view cause, std::string_view remedy);

/// False where nothing trains, or the user accepts the file as it is.
bool wants_module_gradients(const ImportOptions& options);
/// True if --train matches this name.
bool is_named_to_train(const ImportOptions& options, const std::string& name);
/// True if a parameter of this name gets a gradient.
bool would_train(const ImportOptions& options, const std::string& name);
bool would_train(const ImportOptions& options, const Leaf& leaf);

/// "a, b, c and 4 more"
std::string some_of(const std::vector<std::string>& names);

class GradientPaths {
 public:
  GradientPaths(const Graph& graph, const ImportOptions& options);

  /// True if a gradient reaches `result` from an output, and goes on from `operand` to what trains.
  [[nodiscard]] bool cross(ValueId operand, ValueId result) const {
    return from_variable_[index(operand)] && to_output_[index(result)];
  }

  /// True if the value depends on what trains.
  [[nodiscard]] bool varies(ValueId value) const { return from_variable_[index(value)]; }

 private:
  std::vector<bool> from_variable_;
  std::vector<bool> to_output_;
};

}  // namespace koila
