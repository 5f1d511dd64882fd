#include "tools/driver/verify/difference.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace koila {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kLeastGradientShare = 1e-2;
constexpr std::int64_t kPiece = 1 << 18;  // elements that are widened at a time

struct Norms {
  double error = kInfinity;
  double expected = 0;
};

Norms norms_of(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.sizes() != expected.sizes()) return {};
  // An output that streams from a GPU arrives in host memory.
  if (actual.device() != expected.device()) return norms_of(actual.cpu(), expected.cpu());
  if (!expected.is_floating_point()) {
    return {actual.ne(expected).count_nonzero().item<double>(),
            static_cast<double>(expected.numel())};
  }
  const auto ours = actual.detach().reshape(-1).split(kPiece);
  const auto theirs = expected.detach().reshape(-1).split(kPiece);
  Norms squares{0, 0};
  for (std::size_t i = 0; i < ours.size(); ++i) {
    const at::Tensor a = ours[i].to(at::kDouble);
    const at::Tensor b = theirs[i].to(at::kDouble);
    // Masked scores are infinite on both sides, and that is no error.
    squares.error += a.sub(b).masked_fill_(a.eq(b), 0).square_().sum().item<double>();
    squares.expected += b.nan_to_num(0, 0, 0).square_().sum().item<double>();
  }
  return {std::isnan(squares.error) ? kInfinity : std::sqrt(squares.error),
          std::sqrt(squares.expected)};
}

}  // namespace

std::vector<Difference> differences(const NamedTensors& actual, const NamedTensors& expected) {
  std::map<std::string, Norms> norms;
  for (const auto& [name, tensor] : actual) norms[name] = {};
  double largest_gradient = 0;
  for (const auto& [name, tensor] : expected) {
    norms[name] = actual.contains(name) ? norms_of(actual.at(name), tensor) : Norms{};
    if (name.starts_with("grad/"))
      largest_gradient = std::max(largest_gradient, norms[name].expected);
  }
  std::vector<Difference> result;
  for (const auto& [name, norm] : norms) {
    const double least = name.starts_with("grad/") ? kLeastGradientShare * largest_gradient : 0;
    result.push_back({name, norm.error == 0 ? 0 : norm.error / std::max(norm.expected, least)});
  }
  std::ranges::stable_sort(result, std::greater(), &Difference::error);
  return result;
}

}  // namespace koila
