#include "tools/driver/compile/model_digests.h"

#include "compiler/ir/text.h"
#include "runtime/io/checksum.h"
#include "runtime/plan/provenance.h"

namespace koila {
namespace {

/// Leaves out the sizes that were planned for, the names that an exporter makes up, and the values
/// of parameters and statistics, which a checkpoint holds or compares itself.
std::string digest_of(Graph graph) {
  Checksum sum;
  graph.hints.clear();
  graph.guards.clear();
  for (Node& node : graph.nodes) node.source.clear();
  for (Leaf& leaf : graph.leaves) {
    if (leaf.role != Role::constant) continue;
    leaf.name.clear();
    sum.add(leaf.data.bytes);
  }
  sum.add_field(to_text(graph));
  return sum.text();
}

}  // namespace

std::map<std::string, std::string> model_digests(const Graph& graph,
                                                 const std::vector<std::filesystem::path>& files) {
  Checksum sum;
  for (const std::filesystem::path& path : files) {
    const InputFile file(path);
    sum.add_field(checksum_of(file, 0, file.size()));
  }
  return {{kModelFiles, sum.text()}, {kModelGraph, digest_of(graph)}};
}

}  // namespace koila
