#include "tests/support/parse_graph.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "compiler/ir/operator.h"
#include "runtime/plan/role.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr int kMaxListDepth = 8;

class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text), rest_(text) {}

  [[nodiscard]] std::ptrdiff_t line() const {
    return 1 + std::ranges::count(text_.substr(0, text_.size() - rest_.size()), '\n');
  }

  bool at_end() {
    skip();
    return rest_.empty();
  }

  bool sees(std::string_view token) { return !at_end() && rest_.starts_with(token); }

  bool accept(std::string_view token) {
    if (!sees(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) fail("expected '", token, "'");
  }

  bool keyword(std::string_view name) {
    const bool ends = !at_end() && (rest_.size() <= name.size() || !in_word(rest_[name.size()]));
    return ends && accept(name);
  }

  std::string_view word() {
    skip();
    const auto length = std::ranges::find_if_not(rest_, in_word) - rest_.begin();
    if (length == 0) fail("expected a name or a number");
    return take(static_cast<std::size_t>(length));
  }

  std::string quoted() {
    expect("\"");
    std::string text;
    while (!rest_.starts_with('"')) {
      const char c = take(1)[0];
      text += c == '\\' ? static_cast<char>(number<int>(take(2), 16)) : c;
    }
    take(1);
    return text;
  }

  /// Reads up to a comma or a closing bracket that is not the size's own.
  Size size() {
    std::size_t length = 0;
    for (int depth = 0; length < rest_.size(); ++length) {
      const char c = rest_[length];
      if (depth == 0 && (c == ',' || c == ']' || c == '}')) break;
      depth += static_cast<int>(c == '(') - static_cast<int>(c == ')');
    }
    return parse_size(take(length));
  }

  template <class Read>
  void list(std::string_view close, const Read& read) {
    for (bool first = true; !accept(close); first = false) {
      if (!first) expect(",");
      read();
    }
  }

  Shape shape() {
    Shape sizes;
    expect("[");
    list("]", [&] { sizes.push_back(size()); });
    return sizes;
  }

  Type type() { return {parse_dtype(word()), shape()}; }

  template <class Number, class... Base>
  static Number number(std::string_view text, Base... base) {
    Number value{};
    const char* last = std::to_address(text.end());
    const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value, base...);
    if (error != std::errc() || end != last) fail("'", text, "' is not a number");
    return value;
  }

  Attribute attribute(int depth = 0) {
    if (accept("{")) {
      if (depth == kMaxListDepth) fail("lists nest more than ", kMaxListDepth, " deep");
      AttributeList all;
      list("}", [&] { all.items.push_back(attribute(depth + 1)); });
      return all;
    }
    if (keyword("none")) return std::monostate();
    if (keyword("operand")) return NextOperand();
    if (sees("\"")) return quoted();
    if (sees("[")) return shape();
    if (sees("(")) return size();
    const std::string_view text = word();
    if (text == "true" || text == "false") return text == "true";
    if (text.find_first_not_of("-0123456789") == std::string_view::npos) return parse_size(text);
    if (std::isalpha(static_cast<unsigned char>(text[0])) != 0 && text != "inf" && text != "nan") {
      return sees("[") ? Attribute(Type{parse_dtype(text), shape()}) : parse_dtype(text);
    }
    return number<double>(text);
  }

 private:
  static bool in_word(char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 ||
           std::string_view("_$.+-:").find(c) != std::string_view::npos;
  }

  void skip() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  std::string_view take(std::size_t length) {
    if (length > rest_.size()) fail("the text ends too early");
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return taken;
  }

  std::string_view text_;
  std::string_view rest_;
};

class GraphParser {
 public:
  GraphParser(Scanner& in, int depth) : in_(in), depth_(depth) {
    if (depth > kMaxSweepDepth) fail("sweeps nest more than ", kMaxSweepDepth, " deep");
  }

  Graph parse() {
    while (depth_ == 0 ? !in_.at_end() : !in_.keyword("end")) item();
    return std::move(graph_);
  }

 private:
  void item() {
    if (in_.keyword("dim")) {
      const std::string name(in_.word());
      in_.expect("=");
      graph_.hints[name] = Scanner::number<std::int64_t>(in_.word());
    } else if (in_.keyword("guard")) {
      const Shape sides = in_.shape();
      if (sides.size() != 2) fail("a guard has two sides");
      const bool equal = in_.accept("==");
      if (!equal) in_.expect("<=");
      graph_.guards.push_back({sides[0], sides[1], equal, in_.keyword("at") ? in_.quoted() : ""});
    } else if (in_.keyword("output")) {
      graph_.outputs.push_back(named());
    } else if (in_.keyword("update")) {
      graph_.updates.push_back(named());
    } else {
      definition();
    }
  }

  Named named() {
    std::string name = in_.quoted();
    in_.expect("=");
    return {std::move(name), value()};
  }

  std::string value_name() {
    in_.expect("%");
    return std::string(in_.word());
  }

  ValueId value() {
    const std::string name = value_name();
    const auto found = values_.find(name);
    if (found == values_.end()) fail("%", name, " is not defined");
    return found->second;
  }

  void definition() {
    std::vector<std::string> names;
    if (in_.sees("%")) in_.list("=", [&] { names.push_back(value_name()); });
    const std::string_view what = in_.word();
    const std::vector<ValueId> made = in_.accept("(") ? node(what) : std::vector{leaf(what)};
    if (made.size() != names.size()) fail(what, " has ", made.size(), " results");
    for (std::size_t i = 0; i < made.size(); ++i) {
      if (!values_.emplace(names[i], made[i]).second) fail("%", names[i], " is defined twice");
    }
  }

  ValueId leaf(std::string_view role) {
    std::string name = in_.quoted();
    in_.expect(":");
    const Expr value = builder_.leaf(parse_role(role), std::move(name), in_.type());
    if (in_.keyword("batch_axis")) {
      graph_.leaves.back().batch_axis = wrap_dim(Scanner::number<int>(in_.word()), value.rank());
    }
    while (in_.keyword("alias")) graph_.leaves.back().aliases.push_back(in_.quoted());
    while (in_.keyword("reached_by")) graph_.leaves.back().reached_by.push_back(in_.quoted());
    return value.id;
  }

  std::vector<ValueId> node(std::string_view op) {
    Node node{&find_operator(op)};
    in_.list(")", [&] { node.operands.push_back(value()); });
    if (in_.accept("{")) {
      in_.list("}", [&] {
        const std::string name(in_.word());
        in_.expect("=");
        node.attributes[name] = in_.attribute();
      });
    }
    std::vector<Type> stated;
    for (bool more = in_.accept(":"); more; more = in_.accept(",")) stated.push_back(in_.type());
    if (in_.keyword("at")) node.source = in_.quoted();

    node.pinned = in_.keyword("pinned");
    if (in_.keyword("begin")) {
      node.body = std::make_shared<const Graph>(GraphParser(in_, depth_ + 1).parse());
    }
    std::vector<ValueId> results = builder_.clone(node, node.operands);
    for (std::size_t i = 0; i < stated.size(); ++i) {
      if (i >= results.size() || graph_.type(results[i]) != stated[i]) {
        fail(op, " does not give ", stated[i]);
      }
    }
    return results;
  }

  Scanner& in_;
  int depth_;
  Graph graph_;
  Builder builder_{graph_};
  std::map<std::string, ValueId> values_;
};

}  // namespace

Graph parse_graph(std::string_view text) {
  Scanner in(text);
  try {
    return GraphParser(in, 0).parse();
  } catch (const Error& error) {
    fail("line ", in.line(), ": ", error.what());
  }
}

}  // namespace koila
