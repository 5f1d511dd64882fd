#include "runtime/shape/size.h"

#include <doctest/doctest.h>

#include <functional>
#include <random>

#include "koila/error.h"

namespace koila {
namespace {

Size size(std::string_view text) { return parse_size(text); }

TEST_CASE("equal polynomials compare equal") {
  CHECK(size("(a + b) * (a - b)") == size("a*a - b*b"));
  CHECK(size("(4*a + 7) // 2") == size("2*a + 3"));
  CHECK(size("((a + 1) // 2 + 1) // 2") == size("(a + 3) // 4"));
  CHECK(size("min(a, b)") == size("min(b, a)"));
  CHECK(size("max(a*b, a)") == size("a*b"));
  CHECK(size("min(a // 2, a)") == size("a // 2"));
  CHECK(size("a // 2") != size("(a + 1) // 2"));
}

TEST_CASE("division is exact or refused") {
  CHECK(divide_exactly(size("6*a*b + 6*a"), size("2*b + 2")) == size("3*a"));
  CHECK(!divide_exactly(size("6*a + 1"), 2));
  CHECK(!divide_exactly(size("a"), size("b")));
  CHECK(gcd(size("6*a*b"), size("4*a*c")) == size("2*a"));
}

TEST_CASE("a dimension is at least 1, and a loop's start may be 0") {
  CHECK(provably_at_most(1, size("a")));
  CHECK(!provably_at_most(2, size("a")));
  CHECK(!provably_at_most(1, size("$start0")));
}

TEST_CASE("bad sizes are errors") {
  CHECK_THROWS_AS(size("a +"), Error);
  CHECK_THROWS_AS(size("a // 0"), Error);
  CHECK_THROWS_AS(size("9223372036854775807 + 1"), Error);
  CHECK_THROWS_AS(size("-9223372036854775808 // -1"), Error);
  CHECK_THROWS_AS(parse_size(std::string(100000, '(')), Error);
  CHECK_THROWS_WITH((void)size("a").evaluate({}), "the size 'a' has no value");
}

TEST_CASE("simplifying, printing and proving agree with plain arithmetic") {
  std::mt19937 random(1);
  const auto below = [&](int count) { return static_cast<std::int64_t>(random() % count); };
  for (int trial = 0; trial < 2000; ++trial) {
    Bindings bindings;
    const std::function<std::pair<Size, std::int64_t>(int)> draw =
        [&](int depth) -> std::pair<Size, std::int64_t> {
      if (depth == 0) {
        const Symbol symbol(below(2) == 0 ? "a" : "b");
        if (!bindings.find(symbol)) bindings.set(symbol, 1 + below(9));
        const std::int64_t number = below(11) - 4;
        return below(2) == 0 ? std::pair(Size(symbol), *bindings.find(symbol))
                             : std::pair(Size(number), number);
      }
      const auto [x, i] = draw(depth - 1);
      const auto [y, j] = draw(static_cast<int>(below(depth)));
      if (provably_at_most(x, y)) REQUIRE(i <= j);
      switch (below(6)) {
        case 0:
          return {x + y, i + j};
        case 1:
          return {x - y, i - j};
        case 2:
          return {x * y, i * j};
        case 3:
          return {min(x, y), std::min(i, j)};
        case 4:
          return {max(x, y), std::max(i, j)};
        default:
          return j == 0 ? std::pair(x, i)
                        : std::pair(floor_div(x, y), (i - (((i % j) + j) % j)) / j);
      }
    };
    const auto [drawn, value] = draw(4);
    REQUIRE(drawn.evaluate(bindings) == value);
    REQUIRE(parse_size(drawn.text()).evaluate(bindings) == value);
  }
}

}  // namespace
}  // namespace koila
