// What torch.export assumed of the inputs' sizes, which it records as Python.

#include "compiler/import/torch/aten/assumptions.h"

#include <algorithm>
#include <cctype>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr int kMaxConditionNesting = 32;
constexpr std::string_view kSize = ".size()[";

std::string letters_of(std::string_view text) {
  std::string letters;
  for (const unsigned char c : text) {
    if (std::isalnum(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

/// The input at a path such as "['batch']['Ids']" is called "batch_ids".
const Leaf& input_at(std::string_view path, const Graph& graph) {
  std::vector<const Leaf*> found;
  std::size_t number = 0;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.role != Role::input) continue;
    if (path == concat("['", leaf.name, "']") || path == concat("['flat_args'][", number++, "]"))
      return leaf;
    if (letters_of(leaf.name) == letters_of(path)) found.push_back(&leaf);
  }
  if (found.size() != 1) fail("no input is at ", path);
  return *found[0];
}

/// With each "L['x'].size()[0]" replaced by that size.
std::string with_sizes(std::string_view text, const Graph& graph) {
  std::string result;
  for (std::size_t start = 0; (start = text.find("L[")) != std::string_view::npos;) {
    const std::size_t middle = text.find(kSize, start);
    const std::size_t end = text.find(']', middle);
    if (end == std::string_view::npos) fail("it is about more than sizes");
    const Leaf& input = input_at(text.substr(start + 1, middle - start - 1), graph);
    const Shape& shape = graph.type(input.value).shape;
    const std::size_t digits = middle + kSize.size();
    const std::int64_t dim = parse_size(text.substr(digits, end - digits)).constant().value_or(-1);
    result += concat(text.substr(0, start), '(',
                     shape[wrap_dim(dim, static_cast<int>(shape.size()))], ')');
    text.remove_prefix(end + 1);
  }
  return result.append(text);
}

struct Condition {
  enum class Kind : std::uint8_t { all, any, equal, unequal, at_most };
  Kind kind = Kind::all;
  Size left;
  Size right;
  std::vector<Condition> parts;
};
using Kind = Condition::Kind;

/// The text between the places where `word` stands outside all brackets.
std::vector<std::string_view> split_at(std::string_view text, std::string_view word) {
  std::vector<std::string_view> parts;
  std::size_t start = 0;
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    depth += text[i] == '(' ? 1 : text[i] == ')' ? -1 : 0;
    if (depth != 0 || i < start || !text.substr(i).starts_with(word)) continue;
    parts.push_back(text.substr(start, i - start));
    start = i + word.size();
  }
  parts.push_back(text.substr(start));
  return parts;
}

/// `a < b < c` compares three.
std::optional<Condition> read_comparison(std::string_view text, bool negated) {
  for (const std::string_view sign : {"==", "!=", "<=", ">=", "<", ">"}) {
    const std::vector<std::string_view> sides = split_at(text, sign);
    if (sides.size() == 1) continue;
    Condition chain{negated ? Kind::any : Kind::all};
    for (std::size_t i = 1; i < sides.size(); ++i) {
      Size left = parse_size(sides[i - 1]);
      Size right = parse_size(sides[i]);
      if (sign == "==" || sign == "!=") {
        chain.parts.push_back(
            {(sign == "==") != negated ? Kind::equal : Kind::unequal, left, right});
        continue;
      }
      if ((sign[0] == '>') != negated) std::swap(left, right);
      chain.parts.push_back(
          {Kind::at_most, (sign.size() == 1) != negated ? left + 1 : left, right});
    }
    return chain;
  }
  return {};
}

Condition read_condition(std::string_view text, bool negated, int depth) {
  if (depth > kMaxConditionNesting) fail("it nests too deeply");
  while (text.starts_with(' ')) text.remove_prefix(1);
  for (const std::string_view word : {" or ", " and "}) {
    const std::vector<std::string_view> parts = split_at(text, word);
    if (parts.size() == 1) continue;
    Condition condition{(word == " or ") != negated ? Kind::any : Kind::all};
    for (const std::string_view part : parts)
      condition.parts.push_back(read_condition(part, negated, depth + 1));
    return condition;
  }
  if (text.starts_with("not")) return read_condition(text.substr(3), !negated, depth + 1);
  if (auto comparison = read_comparison(text, negated)) return *std::move(comparison);
  if (!text.starts_with('(') || !text.ends_with(')')) fail("it is no comparison");
  return read_condition(text.substr(1, text.size() - 2), negated, depth + 1);
}

bool holds(const Condition& condition, const ImportContext& context) {
  const auto part_holds = [&](const Condition& part) { return holds(part, context); };
  if (condition.kind == Kind::all) return std::ranges::all_of(condition.parts, part_holds);
  if (condition.kind == Kind::any) return std::ranges::any_of(condition.parts, part_holds);
  const std::int64_t gap = context.hint(condition.left - condition.right);
  return condition.kind == Kind::at_most ? gap <= 0 : (gap == 0) == (condition.kind == Kind::equal);
}

/// Of alternatives, the first that holds at the hints is guarded.
bool guard(const Condition& condition, ImportContext& context) {
  const auto& [kind, left, right, parts] = condition;
  if (kind == Kind::all)
    return std::ranges::all_of(parts, [&](const Condition& part) { return guard(part, context); });
  if (kind == Kind::any) {
    return std::ranges::any_of(
        parts, [&](const Condition& part) { return holds(part, context) && guard(part, context); });
  }
  if (kind == Kind::at_most) return context.assume_at_most(left, right);
  if (kind == Kind::unequal) return context.assume_at_most(1, (left - right) * (left - right));
  if (!holds(condition, context) && !left.symbol() && !right.symbol()) return false;
  context.require_equal(left, right);
  return true;
}

}  // namespace

void assume(ImportContext& context, const std::string& condition) {
  // Layouts change no result, and arguments that are not tensors are part of the graph.
  if (condition.find(kSize) == std::string::npos ||
      condition.find(".stride()") != std::string::npos)
    return;
  context.set_source("the exporter's assumption " + condition);
  Condition read;
  try {
    read = read_condition(with_sizes(condition, context.graph()), false, 0);
  } catch (const Error&) {
    throw UnreadableAssumption(context.source() + " cannot be checked");
  }
  if (!guard(read, context))
    fail(context.source(), " does not hold at these sizes. Give others with --dim or --example");
}

}  // namespace koila
