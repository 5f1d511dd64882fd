#include "tools/driver/train/validation.h"

#include <algorithm>

namespace koila {
namespace {

struct Prediction {
  std::string output;
  at::Tensor classes;
};

/// The class with the best score at each place of `target`, if an output has one more axis than
/// it: the second, as cross-entropy has it, or else the last.
Prediction predicted_classes(const NamedTensors& outputs, const at::Tensor& target) {
  for (const auto& [name, scores] : outputs) {
    if (!scores.is_floating_point() || scores.dim() != target.dim() + 1 || target.dim() == 0)
      continue;
    for (const std::int64_t axis : {std::int64_t{1}, target.dim()}) {
      if (scores.size(axis) > 1 && scores.select(axis, 0).sizes() == target.sizes())
        return {name, scores.argmax(axis).cpu()};
    }
  }
  return {};
}

}  // namespace

Validation validate(Runner& runner, const Dataset& data, const Samples& rows, std::int64_t batch,
                    const Rank& rank) {
  Validation validation{std::ssize(rows)};
  std::int64_t right = 0;
  std::int64_t labelled = 0;
  std::string counted;
  runner.eval();
  for (std::int64_t start = 0; start < validation.samples; start += batch) {
    const std::int64_t count = std::min(batch, validation.samples - start);
    const auto [first, length] = rank.part(runner, count);
    const auto own = std::span(rows).subspan(start + first, length);
    const NamedTensors inputs = data.batch(own);
    const StepResult result = data.step(runner, inputs, own);
    validation.loss += result.loss.item<double>() * static_cast<double>(count);

    const auto target = inputs.find("target");
    if (target == inputs.end() || target->second.is_floating_point()) continue;
    const auto [output, classes] = predicted_classes(result.outputs, target->second);
    if (!classes.defined()) continue;
    counted = output;
    right += classes.eq(target->second).count_nonzero().item<std::int64_t>();
    labelled += target->second.ge(0).count_nonzero().item<std::int64_t>();
  }
  runner.train();
  validation.loss /= static_cast<double>(validation.samples);
  // Several stages may have class scores. As in one process, the first by name counts.
  for (const std::string& other : rank.group().gather("choose the class scores", counted)) {
    if (!other.empty() && other < counted) right = labelled = 0;
  }
  const auto total = [&](std::int64_t count) {
    return rank.group().total("count right answers", static_cast<double>(count));
  };
  if (const double all = total(labelled); all > 0) validation.accuracy = total(right) / all;
  return validation;
}

}  // namespace koila
