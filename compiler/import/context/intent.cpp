#include "compiler/import/context/intent.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>

#include "compiler/ir/operator.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

bool matches(const std::vector<std::string>& globs, const ImportOptions& options,
             const std::string& name) {
  const std::string whole = options.is_loss ? "loss." + name : name;
  return std::ranges::any_of(
      globs, [&](const std::string& glob) { return fnmatch(glob.c_str(), whole.c_str(), 0) == 0; });
}

bool trains_by_any(const ImportOptions& options, const std::vector<std::string>& names) {
  const auto any = [&](const std::vector<std::string>& globs) {
    return std::ranges::any_of(names, [&](const auto& x) { return matches(globs, options, x); });
  };
  const bool chosen = options.train.empty() ? !options.is_loss : any(options.train);
  return !options.inference && chosen && !any(options.freeze);
}

}  // namespace

void refuse_to_train(std::string_view cause, std::string_view remedy) {
  throw IntentError(concat(cause, ". ", remedy,
                           ". To train the file as it is, which may differ from the module, pass "
                           "--as-exported"));
}

bool wants_module_gradients(const ImportOptions& options) {
  return !options.inference && !options.as_exported;
}

bool is_named_to_train(const ImportOptions& options, const std::string& name) {
  return matches(options.train, options, name);
}

bool would_train(const ImportOptions& options, const std::string& name) {
  return trains_by_any(options, {name});
}

bool would_train(const ImportOptions& options, const Leaf& leaf) {
  if (leaf.role != Role::parameter) return false;
  std::vector<std::string> names = leaf.aliases;
  names.push_back(leaf.name);
  return trains_by_any(options, names);
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr std::size_t kListed = 3;
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), kListed); ++i)
    text += concat(i > 0 ? ", '" : "'", names[i], "'");
  return names.size() > kListed ? concat(text, " and ", names.size() - kListed, " more") : text;
}

GradientPaths::GradientPaths(const Graph& graph, const ImportOptions& options)
    : from_variable_(graph.types.size()), to_output_(graph.types.size()) {
  const auto spread = [&](std::vector<bool>& reached, const Node& node,
                          const std::vector<ValueId>& from, const std::vector<ValueId>& to) {
    if (node.op->stops_gradient ||
        std::ranges::none_of(from, [&](ValueId x) -> bool { return reached[index(x)]; })) {
      return;
    }
    for (const ValueId x : to) reached[index(x)] = is_floating(graph.type(x).dtype);
  };
  for (const Leaf& leaf : graph.leaves) {
    const bool is_variable =
        leaf.role == Role::input
            ? options.is_loss || std::ranges::count(options.grad_inputs, leaf.name) > 0
            : would_train(options, leaf);
    from_variable_[index(leaf.value)] = is_variable && is_floating(graph.type(leaf.value).dtype);
  }
  for (const Node& node : graph.nodes) spread(from_variable_, node, node.operands, node.results);
  for (const Named& output : graph.outputs)
    to_output_[index(output.value)] = is_floating(graph.type(output.value).dtype);
  for (const Node& node : std::views::reverse(graph.nodes))
    spread(to_output_, node, node.results, node.operands);
}

}  // namespace koila
