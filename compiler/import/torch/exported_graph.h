#pragma once

// The nodes of an exported program's graph, and the values that its JSON is made of.

#include <nlohmann/json.hpp>

#include "compiler/import/torch/aten/program.h"

namespace koila {

/// The one member of a union.
std::pair<std::string, const nlohmann::json&> choice(const nlohmann::json& json);
std::int64_t integer(const nlohmann::json& json);
/// ATen's number for an element type, which the file numbers in its own way.
std::int64_t scalar_type(const nlohmann::json& json);
/// The node's own name, after the path of the innermost module that it ran in.
std::string source_of(const nlohmann::json& node);

/// The names of one graph. Those of an inner graph are its own, and are numbered by the same count.
struct Variables {
  std::size_t* count = nullptr;
  std::map<std::string, std::size_t> ids;

  AtenVariable named(const std::string& name);
};

/// Adds the graph's nodes and outputs to `block`.
void read_nodes(const nlohmann::json& graph, Variables& variables, AtenBlock& block);

}  // namespace koila
