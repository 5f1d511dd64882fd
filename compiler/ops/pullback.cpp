#include "compiler/ops/pullback.h"

#include "compiler/ops/families.h"

namespace koila {

void define_pullback(OperatorTable& table) {
  define(table, {.name = "koila::variable",
                 .types =
                     [](const Typing& s) {
                       s.operands(1, 1);
                       return std::vector{s.in(0)};
                     },
                 .builtin = Builtin::variable});
  define(table, {.name = "koila::pullback",  // the variables, and each result with its gradient
                 .types =
                     [](const Typing& s) {
                       std::vector<Type> types;
                       while (std::ssize(types) < s.integer("variables"))
                         types.push_back(s.in(types.size()));
                       for (std::size_t i = types.size(); i < s.arity(); i += 2)
                         s.same(s.in(i).shape, s.in(i + 1).shape);
                       return types;
                     },
                 .builtin = Builtin::pullback});
}

Expr variable(Expr x, std::int64_t position) {
  return x.builder->node("koila::variable", {x}, {{"position", Size(position)}});
}

std::vector<Expr> pullback(const std::vector<Expr>& results, const std::vector<Expr>& gradients,
                           const std::vector<Expr>& variables) {
  if (variables.empty() || results.size() != gradients.size())
    fail("a pullback takes variables, and one gradient for each result");
  std::vector<Expr> operands = variables;
  for (std::size_t i = 0; i < results.size(); ++i)
    operands.insert(operands.end(), {results[i], cast(gradients[i], results[i].dtype())});
  return variables[0].builder->nodes("koila::pullback", operands,
                                     {{"variables", Size(std::ssize(variables))}});
}

}  // namespace koila
