#include "tools/driver/report/modules.h"

#include <sstream>
#include <utility>

namespace koila {
namespace {

constexpr int kMaxDepth = 16;

/// The dotted path of the module around a node or a weight.
std::string module_of(const std::string& name) {
  const std::size_t end = name.rfind(name.find('/') == std::string::npos ? '.' : '/');
  if (end == std::string::npos) return "";
  std::istringstream parts(name.substr(0, end));
  std::string path;
  std::string previous;
  for (std::string part; std::getline(parts, part, '/'); previous = part) {
    // PyTorch's exporter repeats a container's name in its children's: "/layer1/layer1.0".
    if (!previous.empty() && part.starts_with(previous + ".")) {
      path += part.substr(previous.size());
    } else if (!part.empty()) {
      path += (path.empty() ? "" : ".") + part;
    }
  }
  return path;
}

std::string first_parts(const std::string& path, int count) {
  for (std::size_t i = 0; i < path.size(); ++i) {
    if (path[i] == '.' && --count == 0) return path.substr(0, i);
  }
  return path;
}

}  // namespace

std::map<std::string, std::int64_t> bytes_by_module(
    const std::map<std::string, std::int64_t>& bytes_by_name, std::size_t most) {
  std::map<std::string, std::int64_t> modules;
  for (const auto& [name, bytes] : bytes_by_name) modules[module_of(name)] += bytes;
  for (int depth = kMaxDepth; depth >= 1 && modules.size() > most; --depth) {
    for (const auto& [path, bytes] : std::exchange(modules, {}))
      modules[first_parts(path, depth)] += bytes;
  }
  return modules;
}

}  // namespace koila
