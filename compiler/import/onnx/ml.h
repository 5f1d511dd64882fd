#pragma once

// What the models of ai.onnx.ml share. Where its specification is silent, they do as onnxruntime.

#include <cstdint>

#include "compiler/import/onnx/call.h"

namespace koila {

/// Input 0 as [samples, features], in float64 if it has that type and else in float32.
Expr feature_rows(OnnxCall& c);
/// An attribute that is a list of floats or of integers, or a tensor. Empty if the node lacks it.
std::vector<double> reals_in(OnnxCall& c, std::string_view name);
/// The labels in this attribute, as i64[classes].
Expr class_labels(OnnxCall& c, std::string_view name);
/// The label of each row's first best score.
Expr best_label(Expr labels, Expr scores);

/// In the order of ONNX's numbers for them.
enum class PostTransform : std::uint8_t { none, softmax, logistic, softmax_zero };

PostTransform post_transform(OnnxCall& c);
/// Scores are [samples, classes or targets].
Expr transform_scores(Expr scores, PostTransform how);

}  // namespace koila
