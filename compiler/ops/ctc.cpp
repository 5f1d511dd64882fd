// Connectionist temporal classification, by ATen's kernels. The operands are log-probabilities
// [time, batch, classes], padded targets [batch, labels], and each sample's two lengths. The
// gradient's node has that of the losses too.

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"
#include "runtime/plan/machine.h"
#include "runtime/plan/purity.h"

namespace koila {
namespace {

constexpr std::size_t kCtcOperands = 4;
constexpr std::string_view kCtcFunction = "aten::ctc_loss.Tensor";

std::vector<Type> ctc_types(const Typing& s) {
  s.operands(kCtcOperands, kCtcOperands + 1);
  if (s.rank() != 3 || s.rank(1) != 2 || s.same_dtype({1, 2, 3}) != DType::i64)
    fail("it takes [time, batch, classes], i64[batch, labels] and two i64[batch]");
  const Type losses{s.floating({0, kCtcOperands}), {s.in(0).shape[1]}};
  s.same(s.in(1).shape[0], losses.shape[0]);
  for (std::size_t i = 2; i < s.arity(); ++i) s.same(s.in(i).shape, losses.shape);
  return {s.arity() == kCtcOperands ? losses : s.in(0)};
}

Factors ctc_factors(const Signature& s) {
  Factors factors = s.no_factors();
  const int batch = factors.add(s.in(0).shape[1]);
  for (auto* tensors : {&factors.operands, &factors.results}) {
    for (DimFactors& tensor : *tensors) tensor[tensor.size() == 3 ? 1 : 0] = {batch};
  }
  return factors;
}

/// For each time and sample, a state for each label and for each blank around one.
Size ctc_states(const Signature& s) {
  return s.in(0).shape[0] * s.in(0).shape[1] * (s.in(1).shape[1] * 2 + 1);
}

void lower_ctc(Lowering& l) {
  std::vector<View> views;
  views.reserve(l.arity());
  for (std::size_t i = 0; i < l.arity(); ++i) views.push_back(l.operand(i, row_major(l.rank(i))));
  std::vector<Argument> arguments(views.begin(), views.begin() + kCtcOperands);
  const Size no_reduction = 0;
  arguments.insert(arguments.end(), {l.get<Size>("blank"), no_reduction, l.flag("zero_infinity")});
  const Size lattice = ctc_states(l) * element_bytes(l.in(0).dtype);
  const Size vectors = l.in(0).shape[1] * 128 + 8192;  // such as copies of the lengths
  if (l.arity() == kCtcOperands) {
    l.call_returning(std::string(kCtcFunction), std::move(arguments), lattice + vectors);
    return;
  }
  // The forward and the backward lattice. A GPU also sums the two over the blanks, in steps.
  const Size lattices = lattice * (2 + 3 * Size(cuda_symbol()));
  arguments.insert(arguments.end(), {std::vector{views.back()}, Shape{0}, Shape{0}, false});
  l.call_returning(concat(kGradientOf, kCtcFunction), std::move(arguments), lattices + vectors);
}

Gradients ctc_gradient(const Backward& b) {
  return {b.x().builder->node("koila::ctc_loss_grad", {b.x(0), b.x(1), b.x(2), b.x(3), b.grad()},
                              b.node().attributes)};
}

}  // namespace

void define_ctc(OperatorTable& table) {
  Operator op{.name = "koila::ctc_loss_grad",
              .types = ctc_types,
              .factors = ctc_factors,
              .whole = "aligns labels along it",
              .flops = [](const Signature& s) { return ctc_states(s) * 200; },
              .lower = lower_ctc};
  define(table, op);
  op.name = "koila::ctc_loss";
  op.gradient = ctc_gradient;
  op.samples = {{{f32({2, 9, 4}), i64({9, 2}), i64({9}), i64({9})},
                 {{"blank", Size(3)}, {"zero_infinity", true}}}};
  define(table, op);
}

}  // namespace koila
