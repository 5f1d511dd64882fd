#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace koila {

/// Adds up bytes by module, given bytes by the name of a node ("/layer1/layer1.0/conv/Conv") or of
/// a weight ("layer1.0.conv.weight"). Modules are cut at the greatest depth that gives at most
/// `most` of them, or at depth 1. What is in no module goes under "".
std::map<std::string, std::int64_t> bytes_by_module(
    const std::map<std::string, std::int64_t>& bytes_by_name, std::size_t most);

}  // namespace koila
