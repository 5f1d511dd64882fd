#include "runtime/plan/spill.h"

#include <doctest/doctest.h>

#include "koila/error.h"

namespace koila {
namespace {

using Numbers = std::vector<std::int64_t>;

StridedBytes strided(const Size& offset, Shape shape, Shape strides) {
  return strided_bytes_of({{}, offset, std::move(shape), std::move(strides)}, DType::f32, {});
}

TEST_CASE("a dense view is one run, in any order of its dimensions") {
  const StridedBytes rows = strided(10, {3, 1, 5}, {1, 100, 3});
  CHECK(rows.start == 10 * 4);
  CHECK(rows.end == 25 * 4);
  CHECK(rows.bytes == 15 * 4);
  CHECK(rows.loops.empty());
  CHECK(rows.staged_strides == Numbers{1, 15, 3});
}

TEST_CASE("a tile is staged without the gaps between its rows") {
  const StridedBytes tile = strided(2, {2, 3, 4}, {100, 10, 1});
  CHECK(tile.run == 4 * 4);
  CHECK(tile.bytes == 24 * 4);
  CHECK(tile.staged_strides == Numbers{12, 4, 1});
  CHECK(tile.start_of(4) == (2 + 100 + 10) * 4);
  CHECK(tile.end == (2 + 100 + 20 + 4) * 4);
  CHECK(strided(0, {2, 3, 4}, {30, 10, 1}).loops.size() == 1);
}

TEST_CASE("what a view repeats is staged once") {
  CHECK(strided(0, {1000, 4}, {0, 1}).bytes == 4 * 4);
  CHECK(strided(0, {1000, 4}, {0, 7}).staged_strides == Numbers{0, 1});
  CHECK(strided(0, {6, 3}, {1, 1}).bytes == 8 * 4);
  CHECK(strided(5, {0, 3}, {3, 1}).bytes == 0);
}

TEST_CASE("a view that cannot exist is an error") {
  CHECK_THROWS_AS(strided(0, {1LL << 40, 1LL << 40}, {1LL << 40, 1}), Error);
  CHECK_THROWS_AS(strided(0, {3}, {-1}), Error);
}

}  // namespace
}  // namespace koila
