#pragma once

// The operators through which ranks meet. Each rank plans for its own budget, so the planner must
// neither repeat these, split them nor change their order. It cannot: they count as writing, have
// no factors, and each takes a token from the one before.

#include <cstdint>
#include <vector>

#include "compiler/ir/operator.h"

namespace koila {

/// Appends collectives to a graph, which run in the order of these calls.
class Collectives {
 public:
  explicit Collectives(Builder& builder) : builder_(&builder) {}

  /// The sum of x over all ranks.
  Expr sum(Expr x);
  /// Every rank's x, joined along `dim` in the order of the ranks, and then as much of `fill` as
  /// makes that dimension `size` long. For integers, fill gives only its sign: the least or most.
  Expr gather(Expr x, int dim, const Size& size, double fill = 0);
  /// Sums these result leaves over all ranks where they are, after every store before this. Those
  /// that are smaller than the bucket travel together in it.
  void sum_in_place(const std::vector<Expr>& leaves, std::int64_t bucket_bytes);

  struct Sent {
    Expr value;
    int to = 0;
  };
  struct Received {
    Type type;
    int from = 0;
  };
  /// Each of two ranks lists what passes between them in the same order.
  std::vector<Expr> transfer(const std::vector<Sent>& sent, const std::vector<Received>& received);

 private:
  std::vector<Expr> append(std::string_view op, std::vector<Expr> operands, Attributes attributes);

  Builder* builder_;
  std::optional<Expr> token_;
};

}  // namespace koila
