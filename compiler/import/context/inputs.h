#pragma once

// A model's inputs: their symbols, hints and batch axes. These are settled by reading the model
// again whenever its operators force two sizes to be one.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "compiler/import/context/import_context.h"

namespace koila {

/// With neither a size nor a name, it is free and unnamed.
struct DeclaredDim {
  std::optional<std::int64_t> size;
  std::string name;
  std::optional<std::int64_t> hint;  // the size that it was exported with
  std::optional<std::int64_t> least;
  std::optional<std::int64_t> most;
};

struct DeclaredInput {
  std::string name;
  DType dtype = DType::f32;
  std::optional<std::vector<DeclaredDim>> dims;  // none: they are like the example's
  std::optional<Type> traced;                    // which serves where there is no example
};

/// Appends a model's nodes and outputs, given its inputs.
using Translate = std::function<void(ImportContext&, const std::vector<Expr>& inputs)>;

/// What becomes of a batch size that the file has as a constant. Chunks are possible either way.
enum class FixedBatch : std::uint8_t { kept, freed_if_proved };

Graph build_graph(std::vector<DeclaredInput> inputs, const ImportOptions& options,
                  const Translate& translate, FixedBatch fixed_batch = FixedBatch::kept);

}  // namespace koila
