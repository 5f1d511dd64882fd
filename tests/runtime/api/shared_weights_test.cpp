#include "runtime/api/shared_weights.h"

#include <doctest/doctest.h>

#include <optional>

#include "runtime/api/run_plan.h"
#include "tests/runtime/api/sample_plan.h"

namespace koila::sample {
namespace {

constexpr std::int64_t kBytesOfW = kWidth * kWidth * 4;

NamedTensors own_tensors() {
  NamedTensors tensors = weights();
  for (auto& [name, tensor] : tensors) tensor = tensor.to(c10::Device(device())).clone();
  return tensors;
}

BorrowingRunner make_runner(SharedWeights& shared, const NamedTensors& tensors,
                            Optimizer optimizer = Optimizer::none) {
  Plan lent = plan({});
  lent.optimizer = optimizer;
  return shared.make_runner(std::move(lent), tensors, weights_from(weights()));
}

TEST_CASE("a borrowing runner trains and updates the caller's own tensors") {
  const NamedTensors tensors = own_tensors();
  SharedWeights shared("1GiB", device());
  make_runner(shared, tensors).runner.forward(batch(9)).loss.backward();

  const at::Tensor w = leaf_weight();
  loss(batch(9), w).backward();
  CHECK(error(tensors.at("w").grad(), w.grad()) < kClose);
  CHECK(error(tensors.at("total"), batch(9).at("x").sum(0)) < kClose);
}

TEST_CASE("a tensor and its optimiser's state count once, for as long as a runner borrows them") {
  const NamedTensors tensors = own_tensors();
  SharedWeights shared("1GiB", device());
  std::optional<BorrowingRunner> plain = make_runner(shared, tensors);
  const std::int64_t alone = shared.budget().held_bytes();
  CHECK(alone > kBytesOfW);
  {
    const BorrowingRunner first = make_runner(shared, tensors, Optimizer::adam);
    const BorrowingRunner second = make_runner(shared, tensors, Optimizer::adam);
    CHECK(shared.budget().held_bytes() == alone + (2 * kBytesOfW));
  }
  CHECK(shared.budget().held_bytes() == alone);
  plain.reset();
  CHECK(shared.budget().held_bytes() == 0);
}

TEST_CASE("tensors that do not fit are refused, and nothing stays charged") {
  SharedWeights shared("32KiB", device());
  CHECK_THROWS_AS(make_runner(shared, own_tensors()), BudgetError);
  CHECK(shared.budget().held_bytes() == 0);
}

TEST_CASE("only a share of the free memory grows by the weights that have left it") {
  constexpr std::int64_t kResident = std::int64_t{1} << 44;
  CHECK(SharedWeights("1%", device(), kResident).budget().bytes() > kResident);
  CHECK(SharedWeights("1GiB", device(), kResident).budget().bytes() == 1 << 30);
}

}  // namespace
}  // namespace koila::sample
