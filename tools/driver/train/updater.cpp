#include "tools/driver/train/updater.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "runtime/memory/host_storage.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr double kBeta1 = 0.9;
constexpr double kBeta2 = 0.999;
constexpr double kEpsilon = 1e-8;
constexpr std::int64_t kEvictedBytes = std::int64_t{4} << 20U;
constexpr const char* kMomentum = "optimizer/momentum/";
constexpr const char* kMean = "optimizer/exp_avg/";
constexpr const char* kSquare = "optimizer/exp_avg_sq/";

/// Visits tensors of one shape side by side. On the CPU that is in small pieces, since it converts
/// a whole operand first, and since a spilled tensor must not come into memory whole.
void for_each_piece(const std::vector<at::Tensor>& tensors, std::int64_t elements_on_cpu,
                    const std::function<void(const std::vector<at::Tensor>&)>& visit) {
  const std::int64_t total = tensors[0].numel();
  const std::int64_t step = tensors[0].is_cpu() ? elements_on_cpu : 1 << 30;
  for (std::int64_t start = 0; start < total; start += step) {
    std::vector<at::Tensor> pieces;
    pieces.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors)
      pieces.push_back(tensor.view(-1).narrow(0, start, std::min(step, total - start)));
    visit(pieces);
    const std::int64_t end = (start + step) * tensors[0].element_size();
    if (end % kEvictedBytes != 0 && start + step < total) continue;
    for (const at::Tensor& tensor : tensors) HostBytes(tensor.storage()).evict();
  }
}

double squared_norm_of(const NamedTensors& parameters) {
  if (parameters.empty()) return 0;
  at::Tensor sum = at::zeros({}, parameters.begin()->second.options().dtype(at::kDouble));
  for (const auto& [name, weight] : parameters) {
    if (!weight.grad().defined()) continue;
    for_each_piece({weight.grad()}, 1 << 15, [&](const std::vector<at::Tensor>& piece) {
      const auto dtype = at::promoteTypes(piece[0].scalar_type(), at::kFloat);
      const at::Tensor norm = at::linalg_vector_norm(piece[0], 2, std::nullopt, false, dtype);
      sum.addcmul_(norm, norm);
    });
  }
  return sum.item<double>();
}

/// In a file if the weight is.
at::Tensor zeros_beside(const at::Tensor& weight, const std::string& folder) {
  if (!HostBytes(weight.storage()).is_mapped()) return at::zeros_like(weight);
  return at::empty({0}, weight.scalar_type())
      .set_(file_storage(folder, static_cast<std::int64_t>(weight.nbytes())), 0, weight.sizes());
}

}  // namespace

std::string optimizer_to_reserve(const Recipe& recipe) {
  if (recipe.optimizer == "adamw") return "adam";
  return recipe.momentum > 0 ? "momentum" : "sgd";
}

Updater::Updater(Recipe recipe, NamedTensors parameters, Group* stages,
                 const std::string& spill_folder)
    : recipe_(std::move(recipe)), parameters_(std::move(parameters)), stages_(stages) {
  for (const auto& [name, weight] : parameters_) {
    if (recipe_.optimizer == "adamw") {
      if (weight.scalar_type() == at::kHalf) {
        fail("'", name,
             "' is float16, in which AdamW's squared gradients vanish. Export the weights that "
             "train as float32 or bfloat16, or use --optimizer sgd.");
      }
      state_[kMean + name] = zeros_beside(weight, spill_folder);
      state_[kSquare + name] = zeros_beside(weight, spill_folder);
    } else if (recipe_.momentum > 0) {
      state_[kMomentum + name] = zeros_beside(weight, spill_folder);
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
    std::vector<at::Tensor> tensors{weight, weight.grad()};
    for (const char* kind : {kMean, kSquare, kMomentum}) {
      if (const auto found = state_.find(kind + name); found != state_.end())
        tensors.push_back(found->second);
    }
    for_each_piece(tensors, 1 << 20, [&](const std::vector<at::Tensor>& pieces) {
      if (recipe_.clip_norm > 0 && norm > recipe_.clip_norm)
        pieces[1].mul_(recipe_.clip_norm / norm);
      if (recipe_.optimizer == "adamw") {
        update_adamw(pieces, step, learning_rate);
      } else {
        update_sgd(pieces, learning_rate);
      }
    });
  }
  return norm;
}

void Updater::update_sgd(const std::vector<at::Tensor>& pieces, double learning_rate) const {
  at::Tensor direction = pieces[1];
  if (recipe_.weight_decay > 0) direction.add_(pieces[0], recipe_.weight_decay);
  if (recipe_.momentum > 0) direction = pieces[2].mul_(recipe_.momentum).add_(direction);
  pieces[0].add_(direction, -learning_rate);
}

void Updater::update_adamw(const std::vector<at::Tensor>& pieces, std::int64_t step,
                           double learning_rate) const {
  const at::Tensor count = at::scalar_tensor(step, pieces[0].options().dtype(at::kFloat));
  at::_fused_adamw_({pieces[0]}, {pieces[1]}, {pieces[2]}, {pieces[3]}, {}, {count}, learning_rate,
                    kBeta1, kBeta2, recipe_.weight_decay, kEpsilon, /*amsgrad=*/false,
                    /*maximize=*/false);
}

}  // namespace koila
