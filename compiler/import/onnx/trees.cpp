// The tree ensembles of ai.onnx.ml. Each sample walks down all the trees at once, a level a step.

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/onnx/ml.h"

namespace koila {
namespace {

constexpr std::int64_t kMaxLeafScores = std::int64_t{1} << 27;  // nodes times targets

/// In the order of ONNX's numbers for them.
enum class Comparison : std::uint8_t { le, lt, ge, gt, eq, ne, member };
enum class Aggregate : std::uint8_t { average, sum, min, max };

/// A feature is below a threshold, at it, above it, or NaN.
constexpr int kOutcomes = 4;

struct Forest {
  Ints roots;
  Ints features;                   // for each node
  std::vector<double> thresholds;  // for each node
  Ints next;                       // for each node and outcome. A leaf leads to itself.
  std::int64_t targets;
  Aggregate aggregate;
  std::vector<double> scores;  // for each node and target

  [[nodiscard]] std::int64_t size() const { return std::ssize(features); }

  /// What a leaf gives to a target that it has no weight for.
  [[nodiscard]] double no_score() const {
    return aggregate == Aggregate::min ? HUGE_VAL : aggregate == Aggregate::max ? -HUGE_VAL : 0;
  }

  /// It is a leaf until it branches.
  std::int64_t add_node() {
    if (targets < 1 || targets > kMaxLeafScores / (size() + 1))
      fail("its nodes times its ", targets, " targets must be from 1 to ", kMaxLeafScores);
    next.insert(next.end(), kOutcomes, size());
    scores.insert(scores.end(), targets, no_score());
    features.push_back(0);
    thresholds.push_back(0);
    return size() - 1;
  }

  void branch(std::int64_t node, std::int64_t feature, Comparison comparison, double threshold,
              bool nan_passes, std::int64_t yes, std::int64_t no) {
    using enum Comparison;
    const auto is_any = [&](auto... each) { return ((comparison == each) || ...); };
    const std::array passes{is_any(le, lt, ne), is_any(le, ge, eq), is_any(ge, gt, ne),
                            nan_passes || comparison == ne};
    features[node] = feature;
    thresholds[node] = threshold;
    for (int i = 0; i < kOutcomes; ++i) next[(node * kOutcomes) + i] = passes.at(i) ? yes : no;
  }

  void add_score(std::int64_t node, std::int64_t target, double weight) {
    if (target < 0 || target >= targets) fail("it has no target ", target);
    double& score = scores[(node * targets) + target];
    score = aggregate == Aggregate::min   ? std::min(score, weight)
            : aggregate == Aggregate::max ? std::max(score, weight)
                                          : score + weight;
  }

  [[nodiscard]] std::int64_t depth() const {
    std::set<std::int64_t> level(roots.begin(), roots.end());
    for (std::int64_t steps = 0; steps <= kMaxSteps; ++steps) {
      std::set<std::int64_t> below;
      for (const std::int64_t node : level) {
        for (int i = 0; i < kOutcomes; ++i) {
          if (const auto child = next[(node * kOutcomes) + i]; child != node) below.insert(child);
        }
      }
      if (below.empty()) return steps;
      level = std::move(below);
    }
    fail("a tree has a cycle, or is more than ", kMaxSteps, " deep");
  }
};

/// [samples, targets]
Expr forest_scores(OnnxCall& c, const Forest& forest) {
  const Expr x = feature_rows(c);
  if (forest.roots.empty()) fail("it has no trees");
  const auto [lowest, highest] = std::ranges::minmax(forest.features);
  if (lowest < 0 || !c.context.assume_at_most(Size(highest) + 1, x.size(1)))
    fail(x.type(), " has no feature ", lowest < 0 ? lowest : highest);
  const Expr features = c.constant("features", forest.features);
  const Expr thresholds = c.constant("thresholds", forest.thresholds, x.dtype());
  const Expr next = c.constant("next", forest.next);
  Expr node =
      broadcast_to(c.constant("roots", forest.roots), {x.size(0), std::ssize(forest.roots)});
  for (std::int64_t level = forest.depth(); level > 0; --level) {
    const Expr value = gather(x, 1, take(features, 0, node));
    const Expr threshold = take(thresholds, 0, node);
    const Expr side = cast(le(threshold, value), x.dtype()) + cast(lt(threshold, value), x.dtype());
    const Expr outcome = where(pointwise("isnan", {value}), scalar_like(side, 3), side);
    node = take(next, 0, node * kOutcomes + cast(outcome, DType::i64));
  }
  const Expr scores = c.constant("scores", forest.scores, x.dtype());
  const Expr leaves = take(reshape(scores, {forest.size(), forest.targets}), 0, node);
  if (forest.aggregate == Aggregate::sum) return squeeze(sum(leaves, {1}), 1);
  if (forest.aggregate == Aggregate::average) return squeeze(mean(leaves, {1}), 1);
  const Expr best =
      squeeze(forest.aggregate == Aggregate::min ? amin(leaves, {1}) : amax(leaves, {1}), 1);
  return where(eq(best, scalar_like(best, forest.no_score())), scalar_like(best, 0), best);
}

template <class T>
std::vector<T> of_length(std::vector<T> list, std::size_t length, std::string_view name) {
  if (list.size() != length) fail("its '", name, "' has ", list.size(), " entries, not ", length);
  return list;
}

/// Zeros if the node lacks it.
Ints tree_column(OnnxCall& c, std::string_view name, std::size_t length) {
  return of_length(c.integers(name, Ints(length)), length, name);
}

std::vector<double> listed_or_tensor(OnnxCall& c, const std::string& name) {
  const std::vector<double> listed = reals_in(c, name);
  const std::vector<double> stored = reals_in(c, name + "_as_tensor");
  return stored.empty() ? listed : stored;
}

/// The older operators name each node by its tree and its number there. Their leaves' attributes
/// start with `prefix`.
Forest numbered_forest(OnnxCall& c, const std::string& prefix, std::int64_t targets,
                       Aggregate aggregate) {
  static const std::vector<std::string> names{"BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE",
                                              "BRANCH_GT",  "BRANCH_EQ", "BRANCH_NEQ"};
  listed_or_tensor(c, "nodes_hitrates");
  const auto& modes = c.get<std::vector<std::string>>("nodes_modes");
  const Ints trees = tree_column(c, "nodes_treeids", modes.size());
  const Ints numbers = tree_column(c, "nodes_nodeids", modes.size());
  const Ints features = tree_column(c, "nodes_featureids", modes.size());
  const Ints yes = tree_column(c, "nodes_truenodeids", modes.size());
  const Ints no = tree_column(c, "nodes_falsenodeids", modes.size());
  const Ints nan_passes = tree_column(c, "nodes_missing_value_tracks_true", modes.size());
  const auto thresholds =
      of_length(listed_or_tensor(c, "nodes_values"), modes.size(), "nodes_values");

  Forest forest{.targets = targets, .aggregate = aggregate};
  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> places;
  std::set<std::int64_t> begun;
  for (std::size_t i = 0; i < modes.size(); ++i) {
    if (begun.insert(trees[i]).second) forest.roots.push_back(forest.size());
    places[{trees[i], numbers[i]}] = forest.add_node();
  }
  const auto place = [&](std::int64_t tree, std::int64_t number) {
    const auto found = places.find({tree, number});
    if (found == places.end()) fail("its tree ", tree, " has no node ", number);
    return found->second;
  };
  for (std::int64_t i = 0; i < std::ssize(modes); ++i) {
    if (modes[i] == "LEAF") continue;
    const auto mode = std::ranges::find(names, modes[i]);
    if (mode == names.end()) fail("the mode ", modes[i], " is not supported");
    forest.branch(i, features[i], static_cast<Comparison>(mode - names.begin()), thresholds[i],
                  nan_passes[i] != 0, place(trees[i], yes[i]), place(trees[i], no[i]));
  }
  const std::vector<double> weights = listed_or_tensor(c, prefix + "_weights");
  const Ints leaf_trees = tree_column(c, prefix + "_treeids", weights.size());
  const Ints leaves = tree_column(c, prefix + "_nodeids", weights.size());
  const Ints ids = tree_column(c, prefix + "_ids", weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i)
    forest.add_score(place(leaf_trees[i], leaves[i]), ids[i], weights[i]);
  return forest;
}

Expr based_scores(OnnxCall& c, const Forest& forest) {
  const Expr scores = forest_scores(c, forest);
  const std::vector<double> base = listed_or_tensor(c, "base_values");
  if (base.empty()) return scores;
  return scores +
         c.constant("base", of_length(base, forest.targets, "base_values"), scores.dtype());
}

Results tree_regressor(OnnxCall& c) {
  const Aggregate aggregate =
      std::array{Aggregate::sum, Aggregate::average, Aggregate::min, Aggregate::max}.at(
          c.choice("aggregate_function", {"SUM", "AVERAGE", "MIN", "MAX"}));
  const Forest forest = numbered_forest(c, "target", c.get<std::int64_t>("n_targets"), aggregate);
  return cast(transform_scores(based_scores(c, forest), post_transform(c)), DType::f32);
}

Results tree_classifier(OnnxCall& c) {
  const Expr labels = class_labels(c, "classlabels_int64s");
  const std::int64_t classes = fixed(c.context, labels.size(0));
  const PostTransform how = post_transform(c);
  // Two classes may have one score, which is the second's though it is listed as the first's.
  const Ints& ids = c.get<Ints>("class_ids");
  const bool has_one_score = classes == 2 && std::ranges::count(ids, 0) == std::ssize(ids);
  if (classes == 2 && std::ranges::count(ids, 0) == 0)
    fail("a single score that is listed as the second class's is not supported");
  const Forest forest = numbered_forest(c, "class", has_one_score ? 1 : classes, Aggregate::sum);
  Expr scores = based_scores(c, forest);
  if (has_one_score) {
    if (how != PostTransform::none && how != PostTransform::logistic)
      fail("a softmax of a single score is not supported");
    const bool is_probability = how == PostTransform::none && std::ranges::min(forest.scores) >= 0;
    scores = cat({is_probability ? 1.0 - scores : -scores, scores}, 1);
  }
  return std::vector{best_label(labels, scores), cast(transform_scores(scores, how), DType::f32)};
}

Results tree_ensemble(OnnxCall& c) {
  c.ignore("nodes_hitrates");
  const auto numbered = [&](std::string_view name, std::int64_t absent) {
    const std::int64_t number = c.integer(name, absent);
    if (number < 0 || number > 3) fail(name, " = ", number, " is not supported");
    return number;
  };
  const std::vector<double> modes = reals_in(c, "nodes_modes");
  const std::vector<double> weights = reals_in(c, "leaf_weights");
  Forest forest{.targets = c.get<std::int64_t>("n_targets"),
                .aggregate = static_cast<Aggregate>(numbered("aggregate_function", 1))};
  while (forest.size() < std::ssize(modes)) forest.add_node();
  const Ints targets = tree_column(c, "leaf_targetids", weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i)
    forest.add_score(forest.add_node(), targets[i], weights[i]);
  const auto place = [&](std::int64_t number, bool is_leaf) {
    if (number < 0 || number >= std::ssize(is_leaf ? weights : modes))
      fail("it has no node ", number);
    return is_leaf ? std::ssize(modes) + number : number;
  };
  const auto children = [&](const std::string& side) {
    Ints nodes = tree_column(c, "nodes_" + side + "nodeids", modes.size());
    const Ints are_leaves = tree_column(c, "nodes_" + side + "leafs", modes.size());
    for (std::size_t i = 0; i < nodes.size(); ++i) nodes[i] = place(nodes[i], are_leaves[i] != 0);
    return nodes;
  };
  for (const std::int64_t root : c.get<Ints>("tree_roots"))
    forest.roots.push_back(place(root, false));
  const Ints yes = children("true");
  const Ints no = children("false");
  const Ints features = tree_column(c, "nodes_featureids", modes.size());
  const Ints nan_passes = tree_column(c, "nodes_missing_value_tracks_true", modes.size());
  const auto thresholds = of_length(reals_in(c, "nodes_splits"), modes.size(), "nodes_splits");
  const std::vector<double> members = reals_in(c, "membership_values");
  auto member = members.begin();
  for (std::int64_t i = 0; i < std::ssize(modes); ++i) {
    const auto branch = [&](std::int64_t node, Comparison comparison, double threshold,
                            std::int64_t other) {
      forest.branch(node, features[i], comparison, threshold, nan_passes[i] != 0, yes[i], other);
    };
    if (!(modes[i] >= 0 && modes[i] <= 6)) fail("the mode ", modes[i], " is not supported");
    if (const auto mode = static_cast<Comparison>(modes[i]); mode != Comparison::member) {
      branch(i, mode, thresholds[i], no[i]);
      continue;
    }
    // A set ends at a NaN, and becomes a chain of tests for equality.
    const auto end = std::find_if(member, members.end(), [](double x) { return std::isnan(x); });
    if (end == member) fail("a set of members is empty");
    for (std::int64_t node = i; member != end; ++member) {
      const std::int64_t other = member + 1 == end ? no[i] : forest.add_node();
      branch(std::exchange(node, other), Comparison::eq, *member, other);
    }
    if (member != members.end()) ++member;
  }
  const auto how = static_cast<PostTransform>(numbered("post_transform", 0));
  return cast(transform_scores(forest_scores(c, forest), how), c.input().dtype());
}

}  // namespace

void add_onnx_trees(OnnxTable& t) {
  t.insert({{"ai.onnx.ml::TreeEnsemble", tree_ensemble},
            {"ai.onnx.ml::TreeEnsembleClassifier", tree_classifier},
            {"ai.onnx.ml::TreeEnsembleRegressor", tree_regressor}});
}

}  // namespace koila
