#pragma once

// A PyTorch model as plain data: calls of ATen's operators, from TorchScript or torch.export.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compiler/import/compose/aten_codes.h"
#include "compiler/import/context/inputs.h"

namespace koila {

struct AtenList;
class AtenTensor;

/// Stands for a value that the program makes or is given.
struct AtenVariable {
  std::size_t id = 0;
};

/// A Python value. std::monostate is None, and stands for devices and layouts too.
struct AtenValue {
  std::variant<std::monostate, bool, Size, double, std::string, AtenVariable,
               std::shared_ptr<AtenTensor>, std::shared_ptr<AtenList>>
      held;

  template <class T>
  [[nodiscard]] const T* as() const {
    return std::get_if<T>(&held);
  }
  [[nodiscard]] bool is_none() const { return held.index() == 0; }
};

/// A list or a tuple. With a key for each item, it is a dictionary, a named tuple or a module.
struct AtenList {
  std::vector<AtenValue> items;
  std::vector<std::string> keys;
};

inline AtenValue list_of(std::vector<AtenValue> items, std::vector<std::string> keys = {}) {
  return {std::make_shared<AtenList>(AtenList{std::move(items), std::move(keys)})};
}

struct AtenArgument {
  std::string name;  // as in the operator's schema; those that have a default may be left out
  AtenValue value;
};

struct AtenBlock;

struct AtenNode {
  std::string op;  // "aten::add", with no overload
  std::string source;
  std::vector<AtenArgument> arguments;
  std::vector<AtenVariable> results;
  bool unpacks = false;  // the results are the items of what the operator returns
  std::vector<AtenBlock> blocks;
  std::optional<DType> result_dtype;  // of its first result, where the file records that
};

struct AtenBlock {
  std::vector<AtenVariable> inputs;
  std::vector<AtenNode> nodes;
  std::vector<AtenValue> outputs;
};

struct AtenWeight {
  AtenVariable variable;
  std::string name;
  Role role = Role::constant;  // `state` is a buffer, which the program may or may not write
  StoredTensor tensor;
  std::vector<std::string> aliases;
};

struct AtenProgram {
  std::vector<DeclaredInput> inputs;  // one for each of the body's
  std::vector<AtenWeight> weights;
  AtenBlock body;                        // it has one output, which may hold many
  std::vector<std::string> assumptions;  // about the inputs' sizes, in Python
  std::vector<std::string> notes;
  AtenValue sizes;  // a list of integers that the body computes
};

/// With `sizes`, it is a recording: that gets the formulas of the program's, and an operator that
/// is not supported is named with its node.
Graph import_aten(const AtenProgram& program, const ImportOptions& options, Shape* sizes = nullptr);
/// The operators that have an importer. Their in-place forms work too.
std::vector<std::string> aten_operators();

}  // namespace koila
