// The recurrence of an LSTM that quantises its state to 8 bits, over the whole batch's range,
// before each product with a weight of whole numbers. Its gates are input, output, forget and
// candidate.
//
// Operands: what each step adds to the gates [T, N, 4H], the weight [H, 4H], its scales [4H], and
// the first state and cell [N, H]. Results: the states [T, N, H], and the last cell.

#include "compiler/ops/families.h"
#include "runtime/cost/scratch.h"

namespace koila {
namespace {

std::vector<Type> quantized_lstm_types(const Typing& s) {
  s.operands(5, 5);
  if (s.same_dtype({0, 1, 2, 3, 4}) != DType::f32 || s.rank() != 3 || s.rank(1) != 2)
    fail("it takes f32[steps, batch, gates] and a matrix");
  const Size units = s.in(1).shape[0];
  const Shape states{s.in(0).shape[0], s.in(0).shape[1], units};
  s.same(s.in(0).shape[2], 4 * units);
  s.same(s.in(1).shape[1], 4 * units);
  s.same(s.in(2).shape, Shape{4 * units});
  for (const std::size_t i : {3, 4}) s.same(s.in(i).shape, Shape{states[1], units});
  return {f32(states), s.in(4)};
}

void lower_quantized_lstm(Lowering& l) {
  std::vector<Argument> arguments{l.result(0, row_major(3)), l.result(1, row_major(2))};
  for (std::size_t i = 0; i < l.arity(); ++i)
    arguments.emplace_back(l.operand(i, row_major(l.rank(i))));
  // The weight in float64, a few steps' worth of gates, and some single numbers.
  const Shape gates{l.in(0).shape[1], l.in(0).shape[2]};
  l.call("koila::quantized_lstm", std::move(arguments),
         8 * product(l.in(1).shape) + 32 * product(gates) + (1 << 14) +
             matmul_scratch(DType::f64, gates, l.in(1).shape[0]));
}

}  // namespace

void define_quantized_lstm(OperatorTable& table) {
  define(table,
         {.name = "koila::quantized_lstm",
          .types = quantized_lstm_types,
          .factors = [](const Signature& s) { return s.no_factors(); },
          .whole = "quantises each step's state over the whole batch",
          .flops = [](const Signature& s) { return product(s.in(0).shape) * s.in(1).shape[0] * 2; },
          .lower = lower_quantized_lstm,
          .scans = true,
          .samples = {{{f32({4, 3, 8}), f32({2, 8}), f32({8}), f32({3, 2}), f32({3, 2})}}}});
}

}  // namespace koila
