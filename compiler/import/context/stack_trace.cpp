#include "compiler/import/context/stack_trace.h"

#include <algorithm>

namespace koila {
namespace {

bool has(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

}  // namespace

bool ran_in_custom_function(std::string_view stack, std::size_t modules) {
  // Only functions called `forward` are recorded. One that no module accounts for is a Function's.
  std::size_t forwards = 0;
  bool by_name = false;  // the line before calls a forward itself, as super().forward(x) does
  bool by_apply = false;
  bool in_torch = false;  // such as a loss module that is made on the spot
  while (!stack.empty()) {
    const std::string_view line = stack.substr(0, stack.find('\n'));
    stack.remove_prefix(std::min(stack.size(), line.size() + 1));
    if (!has(line, "File \"")) {
      by_name = by_name || (has(line, "forward(") && !has(line, "def "));
      by_apply = by_apply || has(line, ".apply(");
      continue;
    }
    in_torch = has(line, "/torch/") || has(line, "<eval_with_key>");
    if (line.ends_with("in forward") && !by_name && !has(line, "/torch/_")) ++forwards;
    by_name = by_apply = false;
  }
  return by_apply || (modules > 0 && forwards > modules && !in_torch);
}

bool ran_in_inlined_block(std::string_view stack) {
  // The block became a graph of its own, and tracing that recorded its generated code.
  return stack.starts_with("File \"<eval_with_key>") && has(stack, "torch.ops.");
}

}  // namespace koila
