#include "tools/driver/train/updater.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>
#include <utility>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr double kBeta1 = 0.9;
constexpr double kBeta2 = 0.999;
constexpr double kEpsilon = 1e-8;
constexpr const char* kMomentum = "optimizer/momentum/";
constexpr const char* kMean = "optimizer/exp_avg/";
constexpr const char* kSquare = "optimizer/exp_avg_sq/";

double squared_norm_of(const NamedTensors& parameters) {
  if (parameters.empty()) return 0;
  at::Tensor sum = at::zeros({}, parameters.begin()->second.options().dtype(at::kDouble));
  for (const auto& [name, weight] : parameters) {
    if (!weight.grad().defined()) continue;
    // The CPU converts a whole operand first, so it gets small pieces.
    const std::int64_t piece = weight.is_cpu() ? 1 << 15 : 1 << 30;
    for (const at::Tensor& part : weight.grad().reshape(-1).split(piece)) {
      const auto dtype = at::promoteTypes(part.scalar_type(), at::kFloat);
      const at::Tensor norm = at::linalg_vector_norm(part, 2, std::nullopt, false, dtype);
      sum.addcmul_(norm, norm);
    }
  }
  return sum.item<double>();
}

}  // namespace

std::string optimizer_to_reserve(const Recipe& recipe) {
  if (recipe.optimizer == "adamw") return "adam";
  return recipe.momentum > 0 ? "momentum" : "sgd";
}

Updater::Updater(Recipe recipe, NamedTensors parameters, Group* stages)
    : recipe_(std::move(recipe)), parameters_(std::move(parameters)), stages_(stages) {
  for (const auto& [name, weight] : parameters_) {
    if (recipe_.optimizer == "adamw") {
      if (weight.scalar_type() == at::kHalf) {
        fail("'", name,
             "' is float16, in which AdamW's squared gradients vanish. Export the weights that "
             "train as float32 or bfloat16, or use --optimizer sgd.");
      }
      state_[kMean + name] = at::zeros_like(weight);
      state_[kSquare + name] = at::zeros_like(weight);
    } else if (recipe_.momentum > 0) {
      state_[kMomentum + name] = at::zeros_like(weight);
    }
  }
}

double Updater::update(std::int64_t step, double learning_rate) {
  const at::NoGradGuard no_grad;
  const double own = squared_norm_of(parameters_);
  const double norm = std::sqrt(stages_ != nullptr ? stages_->total("take a norm", own) : own);
  if (!std::isfinite(norm)) return norm;
  for (const auto& [name, weight] : parameters_) {
    if (!weight.grad().defined()) continue;
    if (recipe_.clip_norm > 0 && norm > recipe_.clip_norm)
      weight.grad().mul_(recipe_.clip_norm / norm);
    if (recipe_.optimizer == "adamw") {
      update_adamw(name, weight, step, learning_rate);
    } else {
      update_sgd(name, weight, learning_rate);
    }
  }
  return norm;
}

void Updater::update_sgd(const std::string& name, const at::Tensor& weight, double learning_rate) {
  at::Tensor direction = weight.grad();
  if (recipe_.weight_decay > 0) direction.add_(weight, recipe_.weight_decay);
  if (recipe_.momentum > 0)
    direction = state_.at(kMomentum + name).mul_(recipe_.momentum).add_(direction);
  weight.add_(direction, -learning_rate);
}

void Updater::update_adamw(const std::string& name, const at::Tensor& weight, std::int64_t step,
                           double learning_rate) {
  const at::Tensor count = at::scalar_tensor(step, weight.options().dtype(at::kFloat));
  at::_fused_adamw_({weight}, {weight.grad()}, {state_.at(kMean + name)},
                    {state_.at(kSquare + name)}, {}, {count}, learning_rate, kBeta1, kBeta2,
                    recipe_.weight_decay, kEpsilon, /*amsgrad=*/false, /*maximize=*/false);
}

}  // namespace koila
