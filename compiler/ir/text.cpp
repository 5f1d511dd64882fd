#include <array>
#include <charconv>
#include <sstream>
#include <utility>

#include "compiler/ir/operator.h"
#include "compiler/ir/text.h"
#include "runtime/plan/role.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

std::string in_quotes(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string out = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < ' ' || byte == 0x7f || c == '"' || c == '\\') {
      out += {'\\', kHex[byte / 16], kHex[byte % 16]};
    } else {
      out += c;
    }
  }
  return out + '"';
}

struct AttributeText {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(const Size& value) const {
    return value.constant() ? value.text() : "(" + value.text() + ")";
  }
  std::string operator()(double value) const {
    std::array<char, 32> digits{};
    const std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
  std::string operator()(const std::string& value) const { return in_quotes(value); }
  std::string operator()(DType value) const { return concat(value); }
  std::string operator()(const Shape& value) const { return concat(value); }
  std::string operator()(const Type& value) const { return concat(value); }
  std::string operator()(std::monostate /*none*/) const { return "none"; }
  std::string operator()(NextOperand /*place*/) const { return "operand"; }
  std::string operator()(const AttributeList& list) const {
    std::string text;
    for (const Attribute& item : list.items)
      text += (text.empty() ? "" : ", ") + std::visit(*this, item);
    return "{" + text + "}";
  }
};

void print(std::ostream& out, const Graph& graph, const std::string& indent) {
  std::vector<std::size_t> numbers(graph.types.size());
  std::size_t next = 0;
  const auto list = [&](const auto& items, const auto& show) {
    bool first = true;
    for (const auto& item : items) {
      if (!std::exchange(first, false)) out << ", ";
      show(item);
    }
  };
  const auto define = [&](ValueId id) { out << '%' << (numbers[index(id)] = next++); };
  const auto use = [&](ValueId id) { out << '%' << numbers[index(id)]; };

  for (const auto& [name, hint] : graph.hints)
    out << indent << "dim " << name << " = " << hint << '\n';
  for (const Guard& guard : graph.guards) {
    out << indent << "guard " << Shape{guard.left, guard.right} << (guard.equal ? " ==" : " <=")
        << " at " << in_quotes(guard.source) << '\n';
  }
  for (const Leaf& leaf : graph.leaves) {
    out << indent;
    define(leaf.value);
    out << " = " << name_of(leaf.role) << ' ' << in_quotes(leaf.name) << " : "
        << graph.type(leaf.value);
    if (leaf.batch_axis) out << " batch_axis " << *leaf.batch_axis;
    for (const std::string& alias : leaf.aliases) out << " alias " << in_quotes(alias);
    for (const std::string& output : leaf.reached_by) out << " reached_by " << in_quotes(output);
    out << '\n';
  }
  for (const Node& node : graph.nodes) {
    out << indent;
    list(node.results, define);
    out << (node.results.empty() ? "" : " = ") << node.op->name << '(';
    list(node.operands, use);
    out << (node.attributes.empty() ? ")" : ") {");
    list(node.attributes, [&](const auto& entry) {
      out << entry.first << '=' << std::visit(AttributeText{}, entry.second);
    });
    out << (node.attributes.empty() ? "" : "}") << (node.results.empty() ? "" : " : ");
    list(node.results, [&](ValueId id) { out << graph.type(id); });
    if (!label(node).empty()) out << " at " << in_quotes(label(node));
    if (node.pinned) out << " pinned";
    out << (node.body ? " begin\n" : "\n");
    if (node.body) {
      print(out, *node.body, indent + "  ");
      out << indent << "end\n";
    }
  }
  for (const auto* named : {&graph.outputs, &graph.updates}) {
    for (const auto& [name, value] : *named) {
      out << indent << (named == &graph.outputs ? "output " : "update ") << in_quotes(name)
          << " = ";
      use(value);
      out << '\n';
    }
  }
}

}  // namespace

std::string to_text(const Graph& graph) {
  std::ostringstream out;
  print(out, graph, "");
  return out.str();
}

}  // namespace koila
