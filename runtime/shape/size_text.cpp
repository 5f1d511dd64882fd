#include <cctype>
#include <charconv>

#include "runtime/shape/size.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr int kMaxNesting = 64;

class SizeParser {
 public:
  explicit SizeParser(std::string_view text) : text_(text), rest_(text) {}

  Size parse() {
    const Size size = sum(0);
    skip_spaces();
    if (!rest_.empty()) reject();
    return size;
  }

 private:
  [[noreturn]] void reject() const { fail("'", text_.substr(0, 80), "' is not a size"); }

  void skip_spaces() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) reject();
  }

  Size sum(int depth) {
    Size total = term(depth);
    while (true) {
      if (accept("+")) {
        total = total + term(depth);
      } else if (accept("-")) {
        total = total - term(depth);
      } else {
        return total;
      }
    }
  }

  Size term(int depth) {
    Size total = factor(depth);
    while (true) {
      if (accept("*")) {
        total = total * factor(depth);
      } else if (accept("//")) {
        total = floor_div(total, factor(++depth));  // each division nests the ones before it
      } else if (accept("%")) {
        const Size by = factor(++depth);
        total = total - floor_div(total, by) * by;
      } else {
        return total;
      }
    }
  }

  Size factor(int depth) {
    if (depth > kMaxNesting) fail("a size is nested more than ", kMaxNesting, " deep");
    skip_spaces();
    std::int64_t number = 0;
    const char* begin = std::to_address(rest_.begin());
    const auto [end, error] = std::from_chars(begin, begin + rest_.size(), number);
    if (error == std::errc::result_out_of_range) fail("a size overflows 64 bits");
    if (error == std::errc()) {
      rest_.remove_prefix(static_cast<std::size_t>(end - begin));
      return number;
    }
    if (accept("-")) return -factor(depth + 1);
    if (accept("(")) {
      const Size inner = sum(depth + 1);
      expect(")");
      return inner;
    }
    const std::string_view name = identifier();
    if ((name != "min" && name != "max") || !accept("(")) return Symbol(name);
    const Size a = sum(depth + 1);
    expect(",");
    const Size b = sum(depth + 1);
    expect(")");
    return name == "min" ? min(a, b) : max(a, b);
  }

  std::string_view identifier() {
    std::size_t length = rest_.starts_with('$') ? 1 : 0;
    while (length < rest_.size() &&
           (std::isalnum(static_cast<unsigned char>(rest_[length])) != 0 || rest_[length] == '_')) {
      ++length;
    }
    if (length == 0) reject();
    if (rest_.substr(length).starts_with('?')) ++length;
    const std::string_view name = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return name;
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

Size parse_size(std::string_view text) { return SizeParser(text).parse(); }

std::ostream& operator<<(std::ostream& out, const Size& size) { return out << size.text(); }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (std::size_t i = 0; i < shape.size(); ++i) out << (i > 0 ? ", " : "") << shape[i];
  return out << ']';
}

}  // namespace koila
