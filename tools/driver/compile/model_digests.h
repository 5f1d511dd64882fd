#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

/// The entries of Plan::objective that say which model this is, from the imported graph and the
/// files that it came from. See provenance.h.
std::map<std::string, std::string> model_digests(const Graph& graph,
                                                 const std::vector<std::filesystem::path>& files);

}  // namespace koila
