#pragma once

// Short descriptions of graphs and plans, for literal expectations.

#include <string>

#include "compiler/ir/operator.h"
#include "compiler/ir/text.h"
#include "passes/pipeline.h"

namespace koila {

/// The operators in order, without their namespace, and without views and literals.
inline std::string work_of(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes) {
    if (!node.op->is_free())
      text += (text.empty() ? "" : " ") + node.op->name.substr(node.op->name.rfind(':') + 1);
  }
  return text;
}

/// Calls by kernel, and a sweep as its body in brackets.
inline std::string calls_of(const Block& block) {
  std::string text;
  for (const Step& step : block) {
    if (!text.empty()) text += ' ';
    if (const auto* call = std::get_if<Call>(&step)) {
      text += call->op.substr(call->op.rfind(':') + 1);
    } else if (const auto* sweep = std::get_if<Sweep>(&step)) {
      text += "[" + calls_of(sweep->body) + "]";
    } else {
      text += "pause";
    }
  }
  return text;
}

inline int count_of(const std::string& text, const std::string& word) {
  int count = 0;
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

}  // namespace koila
