#pragma once

#include <map>
#include <string>

namespace koila {

/// An archive as PyTorch writes one.
std::string zip_bytes(const std::map<std::string, std::string>& entries);

}  // namespace koila
