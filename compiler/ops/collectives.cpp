#include "compiler/ops/collectives.h"

#include <utility>

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"

namespace koila {
namespace {

using Types = std::vector<Type>;

/// The first operand and the first result are tokens, which get no memory.
void define_collective(OperatorTable& table, std::string name, Types (*results)(const Typing&),
                       void (*lower)(Lowering&), bool after_writes = false) {
  define(table, {.name = std::move(name),
                 .types =
                     [results](const Typing& s) {
                       Types types = results(s);
                       types.insert(types.begin(), s.in(0));
                       return types;
                     },
                 .whole = "exchanges it with other ranks",
                 .lower = lower,
                 .writes = 1,
                 .after_writes = after_writes});
}

View dense_result(Lowering& l, std::size_t i) {
  return l.result(i, row_major(l.out(i).shape.size()));
}

std::vector<View> dense_operands(Lowering& l) {
  std::vector<View> views;
  for (std::size_t i = 1; i < l.arity(); ++i) views.push_back(l.operand(i, row_major(l.rank(i))));
  return views;
}

Types gather_types(const Typing& s) {
  s.operands(2, 2);
  Type type = s.in(1);
  type.shape[wrap_dim(0, s.rank(1))] = s.get<Size>("rows");
  return {type};
}

Types transfer_types(const Typing& s) {
  if (s.get<Shape>("to").size() + 1 != s.arity()) fail("each operand needs a destination");
  Types types = s.list<Type>("received");
  if (s.get<Shape>("from").size() != types.size()) fail("each result needs a sender");
  return types;
}

void lower_transfer(Lowering& l) {
  const std::vector<View> sent = dense_operands(l);
  std::vector<View> received;
  for (std::size_t i = 1; i < l.node().results.size(); ++i) received.push_back(dense_result(l, i));
  l.call("koila::transfer", {received, l.get<Shape>("from"), sent, l.get<Shape>("to")});
}

}  // namespace

void define_collectives(OperatorTable& table) {
  define_collective(
      table, "koila::all_reduce", [](const Typing& s) { return Types{s.in(1)}; },
      [](Lowering& l) {
        const View part = dense_operands(l)[0];
        l.call("koila::all_reduce", {dense_result(l, 1), part});
      });
  define_collective(table, "koila::all_gather", gather_types, [](Lowering& l) {
    const View part = dense_operands(l)[0];
    l.call("koila::all_gather", {dense_result(l, 1), part, l.get<double>("fill")});
  });
  define_collective(
      table, "koila::all_reduce_buckets",
      [](const Typing& s) { return Types{{DType::u8, {s.get<Size>("bucket")}}}; },
      [](Lowering& l) {
        const std::vector<View> totals = dense_operands(l);
        l.call("koila::all_reduce_buckets", {totals, dense_result(l, 1)});
      },
      /*after_writes=*/true);
  define_collective(table, "koila::transfer", transfer_types, lower_transfer);
}

std::vector<Expr> Collectives::append(std::string_view op, std::vector<Expr> operands,
                                      Attributes attributes) {
  operands.insert(operands.begin(), token_ ? *token_ : full(*builder_, {}, DType::i64, Size(0)));
  const std::vector<Expr> results = builder_->nodes(op, operands, std::move(attributes));
  token_ = results[0];
  return {results.begin() + 1, results.end()};
}

Expr Collectives::sum(Expr x) {
  // Every backend adds these types, and none rounds a sum of 16-bit numbers only once.
  const DType wide = is_floating(x.dtype()) ? accumulator_type(x.dtype()) : DType::i64;
  return cast(append("koila::all_reduce", {cast(x, wide)}, {})[0], x.dtype());
}

Expr Collectives::gather(Expr x, int dim, const Size& size, double fill) {
  const Expr rows = transpose(x, 0, dim);
  return transpose(append("koila::all_gather", {rows}, {{"rows", size}, {"fill", fill}})[0], 0,
                   dim);
}

void Collectives::sum_in_place(const std::vector<Expr>& leaves, std::int64_t bucket_bytes) {
  append("koila::all_reduce_buckets", leaves, {{"bucket", Size(bucket_bytes)}});
}

std::vector<Expr> Collectives::transfer(const std::vector<Sent>& sent,
                                        const std::vector<Received>& received) {
  std::vector<Expr> operands;
  Shape to;
  Shape from;
  AttributeList types;
  for (const Sent& one : sent) {
    operands.push_back(one.value);
    to.emplace_back(one.to);
  }
  for (const Received& one : received) {
    types.items.emplace_back(one.type);
    from.emplace_back(one.from);
  }
  return append("koila::transfer", std::move(operands),
                {{"to", to}, {"from", from}, {"received", types}});
}

}  // namespace koila
