// The numeric operators of ai.onnx.ml, but for its trees.

#include "compiler/import/onnx/ml.h"

#include <algorithm>
#include <cmath>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"

namespace koila {
namespace {

Expr listed_reals(OnnxCall& c, std::string_view name, DType dtype) {
  const std::vector<double> values = reals_in(c, name);
  if (values.empty()) fail("it lacks the attribute '", name, "'");
  return c.constant(name, values, dtype);
}

Expr in_reals_of_ml(Expr x) { return x.dtype() == DType::f64 ? x : cast(x, DType::f32); }

Expr same_or_both_nan(Expr a, Expr b) {
  const Expr nans = pointwise("logical_and", {pointwise("isnan", {a}), pointwise("isnan", {b})});
  return pointwise("logical_or", {eq(a, b), nans});
}

Results scale_features(OnnxCall& c) {
  const Expr x = in_reals_of_ml(c.input());
  return cast((x - listed_reals(c, "offset", x.dtype())) * listed_reals(c, "scale", x.dtype()),
              DType::f32);
}

Results normalize_rows(OnnxCall& c) {
  const Expr x = cast(c.input(), DType::f32);
  const std::size_t kind = c.choice("norm", {"MAX", "L1", "L2"});
  const Expr size = kind == 0 ? amax(x, {-1}) : norm(x, {-1}, static_cast<double>(kind));
  return x / where(eq(size, scalar_like(x, 0)), scalar_like(x, 1), size);
}

Results impute(OnnxCall& c) {
  const Expr x = c.input();
  const double real = c.number("replaced_value_float", 0);
  const Size whole = c.integer("replaced_value_int64", 0);
  if (is_floating(x.dtype())) {
    return where(same_or_both_nan(x, scalar_like(x, real)),
                 listed_reals(c, "imputed_value_floats", x.dtype()), x);
  }
  const Expr values = c.constant("values", c.get<Ints>("imputed_value_int64s"));
  return where(eq(x, scalar_like(x, whole)), cast(values, x.dtype()), x);
}

Results extract_features(OnnxCall& c) {
  const Expr x = c.input().rank() == 1 ? unsqueeze(c.input(), 0) : c.input();
  return take(x, -1, flatten(c.input(1), 0, c.input(1).rank()));
}

Results join_features(OnnxCall& c) {
  const Ints& widths = c.get<Ints>("inputdimensions");
  if (widths.size() != c.values.size()) fail("it needs a width for each input");
  std::vector<Expr> parts;
  for (const Expr x : c.inputs()) {
    const Expr rows = x.rank() < 2 ? with_rank(x, 2) : flatten(x, 1, x.rank());
    parts.push_back(crop_or_pad(cast(rows, DType::f32), 1, widths[parts.size()]));
  }
  return cat(parts, 1);
}

Results encode_one_hot(OnnxCall& c) {
  const Expr categories = c.constant("categories", c.get<Ints>("cats_int64s"));
  const Expr hot = cast(eq(unsqueeze(cast(c.input(), DType::i64), -1), categories), DType::f32);
  if (c.flag("zeros", true)) return hot;
  // An unknown category must be an error, as an index out of range is.
  const Expr unknown = cast(1.0 - amax(hot, {-1}), DType::i64);
  return hot * take(full(c.context, {1}, DType::f32, 1), 0, unknown);
}

/// The attribute `what`_int64s, `what`_floats or `what`_tensor.
Expr label_list(OnnxCall& c, const std::string& what) {
  if (const auto* list = c.find<Ints>(what + "_int64s")) return c.constant(what, *list);
  if (const auto* tensor = c.find<StoredTensor>(what + "_tensor"))
    return reshape(c.context.constant(c.node.name + "/" + what, *tensor), {count_of(*tensor)});
  if (c.attribute(what + "_strings") != nullptr) fail("strings are not supported");
  return listed_reals(c, what + "_floats", DType::f32);
}

Results encode_labels(OnnxCall& c) {
  c.ignore("default_string");
  const Expr keys = label_list(c, "keys");
  const Expr values = label_list(c, "values");
  c.context.require_equal(keys.size(0), values.size(0));
  const double real = c.number("default_float", -0.0);
  const Size whole = c.integer("default_int64", -1);
  const Expr absent = c.attribute("default_tensor") != nullptr ? label_list(c, "default")
                      : is_floating(values.dtype())            ? scalar_like(values, real)
                                                               : scalar_like(values, whole);
  const Expr place = where(same_or_both_nan(unsqueeze(c.input(), -1), keys),
                           positions(keys, 0) + 1.0, value_of(c.context, 0));
  return take(cat({reshape(absent, {1}), values}, 0), 0, squeeze(amax(place, {-1}), -1));
}

/// A list of rows as wide as x's.
Expr rows_like(OnnxCall& c, std::string_view name, Expr x) {
  return c.context.view(listed_reals(c, name, x.dtype()), {-1, fixed(c.context, x.size(1))});
}

Expr linear_scores(OnnxCall& c) {
  const Expr x = cast(feature_rows(c), DType::f32);
  const Expr y = matmul(x, transpose(rows_like(c, "coefficients", x), 0, 1));
  return reals_in(c, "intercepts").empty() ? y : y + listed_reals(c, "intercepts", DType::f32);
}

Results linear_regressor(OnnxCall& c) {
  const Expr y = linear_scores(c);
  c.context.require_equal(y.size(1), c.integer("targets", 1));
  return transform_scores(y, post_transform(c));
}

Results linear_classifier(OnnxCall& c) {
  c.ignore("multi_class");  // post_transform says the same
  const Expr labels = class_labels(c, "classlabels_ints");
  const Expr scores = linear_scores(c);
  if (scores.size(1) != labels.size(0)) fail("it needs a row of coefficients for each class");
  return std::vector{best_label(labels, scores), transform_scores(scores, post_transform(c))};
}

/// [samples, support vectors]
Expr kernel_values(OnnxCall& c, Expr x) {
  std::vector<double> parameters = reals_in(c, "kernel_params");
  parameters.resize(3);
  const double gamma = parameters[0];
  const Expr vectors = rows_like(c, "support_vectors", x);
  enum class Kernel : std::uint8_t { linear, polynomial, sigmoid, radial };
  const auto kernel =
      static_cast<Kernel>(c.choice("kernel_type", {"LINEAR", "POLY", "SIGMOID", "RBF"}));
  if (kernel == Kernel::radial) {
    const Expr apart = unsqueeze(x, 1) - vectors;
    return exp(squeeze(sum(apart * apart, {2}), 2) * -gamma);
  }
  const Expr dots = matmul(x, transpose(vectors, 0, 1));
  if (kernel == Kernel::linear) return dots;
  const Expr line = dots * gamma + parameters[1];
  return kernel == Kernel::sigmoid ? pointwise("tanh", {line}) : power(line, parameters[2]);
}

Results svm_regressor(OnnxCall& c) {
  Expr x = cast(feature_rows(c), DType::f32);
  if (c.integer("n_supports", 0) > 0) x = kernel_values(c, x);
  for (const char* name : {"kernel_type", "kernel_params", "support_vectors"}) c.ignore(name);
  Expr y = matmul(x, unsqueeze(listed_reals(c, "coefficients", DType::f32), 1)) +
           listed_reals(c, "rho", DType::f32);
  if (c.flag("one_class")) y = cast(lt(scalar_like(y, 0), y), DType::f32) * 2.0 - 1.0;
  return transform_scores(y, post_transform(c));
}

/// Each pair of classes has a score, which is a vote for one of the two.
Results svm_classifier(OnnxCall& c) {
  constexpr int kMostClasses = 128;
  if (!reals_in(c, "prob_a").empty() || !reals_in(c, "prob_b").empty())
    fail("probabilities are not supported: fit it with probability=False");
  const Expr labels = class_labels(c, "classlabels_ints");
  const Shape counts = as_sizes(c.get<Ints>("vectors_per_class"));
  const std::int64_t classes = std::ssize(counts);
  if (labels.size(0) != classes || classes < 2 || classes > kMostClasses)
    fail("it takes support vectors for each of 2 to ", kMostClasses, " classes");
  const Expr kernels = kernel_values(c, cast(feature_rows(c), DType::f32));
  const std::vector<Expr> values = split(kernels, 1, counts);
  const std::vector<Expr> weights = split(rows_like(c, "coefficients", kernels), 1, counts);
  c.context.require_equal(weights[0].size(0), classes - 1);
  std::vector<Expr> sides;  // for each class, its part of its score against each other class
  sides.reserve(classes);
  for (std::int64_t i = 0; i < classes; ++i)
    sides.push_back(matmul(values[i], transpose(weights[i], 0, 1)));
  Ints first;
  Ints second;
  for (std::int64_t i = 0; i < classes; ++i) {
    for (std::int64_t j = i + 1; j < classes; ++j) {
      first.push_back((i * (classes - 1)) + j - 1);
      second.push_back((j * (classes - 1)) + i);
    }
  }
  const Expr parts = cat(sides, 1);
  const Expr one = c.constant("first", first);
  const Expr other = c.constant("second", second);
  const Expr scores =
      take(parts, 1, one) + take(parts, 1, other) + listed_reals(c, "rho", DType::f32);
  const Expr winners =
      where(lt(scalar_like(scores, 0), scores), one, other) / value_of(c.context, classes - 1);
  const Expr votes = sum(cast(eq(unsqueeze(winners, 2), positions(labels, 0)), DType::i64), {1});
  if (post_transform(c) != PostTransform::none) fail("only post_transform = NONE is supported");
  return std::vector{best_label(labels, squeeze(votes, 1)),
                     classes == 2 ? cat({-scores, scores}, 1) : scores};
}

Results zip_map(OnnxCall& c) {
  c.ignore("classlabels_int64s");
  c.ignore("classlabels_strings");
  c.context.note("the maps of " + c.node.name + " come as a tensor, with a column for each label");
  return c.input();
}

}  // namespace

Expr feature_rows(OnnxCall& c) {
  const Expr x = c.input();
  if (x.rank() != 1 && x.rank() != 2) fail("it takes [samples, features], not ", x.type());
  return in_reals_of_ml(with_rank(x, 2));
}

std::vector<double> reals_in(OnnxCall& c, std::string_view name) {
  const OnnxAttribute* found = c.attribute(name);
  if (found == nullptr) return {};
  if (const auto* list = std::get_if<Ints>(&found->value)) return {list->begin(), list->end()};
  const auto* tensor = std::get_if<StoredTensor>(&found->value);
  if (tensor == nullptr) return c.get<std::vector<double>>(name);
  std::vector<double> values;
  for (std::int64_t i = 0; i < count_of(*tensor); ++i) {
    const Scalar element = element_of(*tensor, i);
    const Size* whole = std::get_if<Size>(&element);
    values.push_back(whole != nullptr ? static_cast<double>(*whole->constant())
                                      : std::get<double>(element));
  }
  return values;
}

Expr class_labels(OnnxCall& c, std::string_view name) {
  if (c.attribute("classlabels_strings") != nullptr)
    fail("its labels are strings, which are not supported: fit the model on integer labels");
  return c.constant("labels", c.get<Ints>(name));
}

Expr best_label(Expr labels, Expr scores) {
  return take(labels, 0, squeeze(first_extreme(scores, 1, true).second, 1));
}

PostTransform post_transform(OnnxCall& c) {
  return static_cast<PostTransform>(
      c.choice("post_transform", {"NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"}));
}

Expr transform_scores(Expr scores, PostTransform how) {
  if (how == PostTransform::none) return scores;
  // onnxruntime leaves a lone score as it is, and ONNX's reference does not.
  if (scores.size(1) == 1) fail("a post_transform of a single score is not supported");
  if (how == PostTransform::logistic) return pointwise("sigmoid", {scores});
  if (how == PostTransform::softmax) return softmax(scores, 1);
  const Expr is_zero = le(abs(scores), scalar_like(scores, 1e-7));
  return softmax(where(is_zero, scalar_like(scores, -HUGE_VAL), scores), 1);
}

void add_onnx_ml(OnnxTable& t) {
  t.insert({{"ai.onnx.ml::ArrayFeatureExtractor", extract_features},
            {"ai.onnx.ml::FeatureVectorizer", join_features},
            {"ai.onnx.ml::Imputer", impute},
            {"ai.onnx.ml::LabelEncoder", encode_labels},
            {"ai.onnx.ml::LinearClassifier", linear_classifier},
            {"ai.onnx.ml::LinearRegressor", linear_regressor},
            {"ai.onnx.ml::Normalizer", normalize_rows},
            {"ai.onnx.ml::OneHotEncoder", encode_one_hot},
            {"ai.onnx.ml::SVMClassifier", svm_classifier},
            {"ai.onnx.ml::SVMRegressor", svm_regressor},
            {"ai.onnx.ml::Scaler", scale_features},
            {"ai.onnx.ml::ZipMap", zip_map}});
  t["ai.onnx.ml::Binarizer"] = [](OnnxCall& c) -> Results {
    const Expr x = in_reals_of_ml(c.input());
    return cast(lt(scalar_like(x, c.number("threshold", 0)), x), c.input().dtype());
  };
}

}  // namespace koila
