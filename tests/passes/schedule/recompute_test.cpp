#include "passes/schedule/recompute.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <limits>
#include <random>

#include "compiler/ops/math.h"
#include "tests/passes/inspection.h"

namespace koila {
namespace {

/// Layers of random widths. If `centred`, each subtracts the batch's mean, which is a barrier.
Graph chain(std::uint32_t seed, int layers, bool centred) {
  std::mt19937 random(seed);
  Graph graph{.hints = {{"N", 4096}}};
  Builder builder(graph);
  Expr x = builder.leaf(Role::input, "x", f32({Symbol("N"), 64}));
  graph.leaves.back().batch_axis = 0;
  for (int i = 0; i < layers; ++i) {
    x = matmul(
        x, builder.leaf(Role::parameter, concat("w", i), f32({x.size(1), 64 << (random() % 4)})));
    x = pointwise("sin", {centred ? x - mean(x, {0}) : x});
  }
  graph.outputs = {{"loss", reshape(sum(x, {0, 1}), {}).id}};
  return make_step(graph, {});
}

struct Point {
  std::int64_t peak;
  double seconds;
};

/// Tries every subset of the values that could be recomputed wherever they are read.
void enumerate(Residency& residency, const std::vector<ValueId>& values, std::size_t left,
               std::vector<Point>& points) {
  if (left == 0) {
    points.push_back({residency.peak(), residency.seconds()});
    return;
  }
  enumerate(residency, values, left - 1, points);
  const ValueId value = values[left - 1];
  const std::size_t mark = residency.mark();
  std::vector<Run> runs;
  for (auto read = residency.next_read(value, 0); read;
       read = residency.next_read(value, read->first + 1)) {
    runs.push_back({*residency.flow().producer(value), read->first});
  }
  residency.add(runs);
  if (residency.mark() != mark) enumerate(residency, values, left - 1, points);
  residency.undo(mark);
}

TEST_CASE("the search comes close to trying every choice of what to keep") {
  double worst = 0;
  double total = 0;
  int cases = 0;
  int missed = 0;
  for (std::uint32_t seed = 0; seed < 12; ++seed) {
    const Graph step = chain(seed, 3, true);
    const Dataflow flow(step);
    const Splitting splitting = propagate(flow, batch_seeds(step));
    const Residency start(flow, splitting, make_regions(flow, splitting), {cost_model_of({}), 64});
    std::vector<ValueId> values;
    for (const ValueId value : start.values()) {
      if (cut_of(flow, splitting, value)) values.push_back(value);
    }
    std::ranges::sort(values, {}, [&](ValueId id) { return flow.producer(id); });
    std::vector<Point> points;
    Residency exhaustive = start;
    enumerate(exhaustive, values, values.size(), points);

    const std::int64_t least = std::ranges::min(points, {}, &Point::peak).peak;
    for (int tenths = 1; tenths < 10; ++tenths) {
      const std::int64_t room = least + ((start.peak() - least) * tenths / 10);
      double best = std::numeric_limits<double>::infinity();
      for (const Point& point : points)
        best = point.peak <= room ? std::min(best, point.seconds) : best;
      Residency greedy = start;
      recompute_cheap_values(greedy);
      recompute_to_fit(greedy, room);
      if (greedy.peak() > room) {
        ++missed;
        continue;
      }
      worst = std::max(worst, greedy.seconds() / best);
      total += greedy.seconds() / best;
      ++cases;
    }
  }
  MESSAGE("estimated time over the best: mean ", total / cases, ", worst ", worst, "; fits ", cases,
          ", misses ", missed);
  CHECK(missed == 0);
  CHECK(total / cases < 1.05);
  CHECK(worst < 1.3);
}

TEST_CASE("inside one block the same search is activation checkpointing") {
  const Graph step = chain(1, 24, false);
  const Dataflow flow(step);
  const Splitting whole = propagate(flow, {});
  Residency residency(flow, whole, make_regions(flow, whole), {cost_model_of({})});
  const Point before{residency.peak(), residency.seconds()};
  recompute_to_fit(residency, before.peak / 2);
  CHECK(residency.peak() <= before.peak / 2);
  CHECK(residency.seconds() < before.seconds * 4 / 3);  // less than one more forward pass
}

TEST_CASE("a deep network, whose gains are mostly remembered, is checkpointed as well") {
  const Graph step = chain(1, 600, false);
  const Dataflow flow(step);
  const Splitting whole = propagate(flow, {});
  Residency residency(flow, whole, make_regions(flow, whole), {cost_model_of({})});
  const Point before{residency.peak(), residency.seconds()};
  recompute_to_fit(residency, before.peak / 10);
  CHECK(residency.peak() <= before.peak / 10);
  CHECK(residency.seconds() < before.seconds * 3 / 2);
}

TEST_CASE("a row of numbers knows its first largest one after additions to ranges") {
  std::mt19937 random(0);
  for (const std::size_t size : {1, 2, 7, 16, 37}) {
    RangeMax tree(size);
    std::vector<std::int64_t> plain(size);
    for (int i = 0; i < 100; ++i) {
      const auto [first, last] = std::minmax({random() % size, random() % size});
      const auto amount = static_cast<std::int64_t>(random() % 9) - 4;
      tree.add(first, last, amount);
      for (std::size_t at = first; at <= last; ++at) plain[at] += amount;
      REQUIRE(tree.argmax() == std::ranges::max_element(plain) - plain.begin());
      REQUIRE(tree.at(i % size) == plain[i % size]);
    }
  }
}

TEST_CASE("undoing every change gives back the first figures") {
  const Graph step = chain(2, 6, true);
  const Dataflow flow(step);
  const Splitting splitting = propagate(flow, batch_seeds(step));
  Residency residency(flow, splitting, make_regions(flow, splitting), {cost_model_of({})});
  const Point before{residency.peak(), residency.seconds()};
  recompute_to_fit(residency, 0);
  CHECK(residency.peak() < before.peak / 2);
  residency.undo(0);
  CHECK(residency.peak() == before.peak);
  CHECK(residency.seconds() == doctest::Approx(before.seconds));
}

}  // namespace
}  // namespace koila
