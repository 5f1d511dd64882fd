#include "compiler/ops/effects.h"

#include <algorithm>
#include <array>

#include "compiler/ops/families.h"

namespace koila {
namespace {

using Types = std::vector<Type>;

constexpr std::array<std::string_view, 4> kMerges{"assign", "sum", "max", "min"};

int merged_dim(const Signature& s) { return s.node().attributes.contains("dim") ? s.dim() : -1; }

Types merger_types(const Typing& s) {
  s.operands(4, 4);
  for (std::size_t i = 1; i < 4; ++i) s.same(s.in(0).shape, s.in(i).shape, merged_dim(s));
  return {};
}

Factors merger_factors(const Signature& s) {
  Factors factors = s.parallel(s.in(0).shape, {merged_dim(s)});
  for (Factor& factor : factors.factors)
    factor.major_only = merged_dim(s) >= 0;  // it must keep its place
  return factors;
}

Types sweep_types(const Typing& s) {
  const auto& body = s.node().body;
  if (!body || body->leaves.size() != s.arity()) fail("its body has the wrong leaves");
  for (std::size_t i = 0; i < s.arity(); ++i) {
    if (body->type(body->leaves[i].value) != s.in(i)) fail("its body has the wrong leaves");
  }
  return {};
}

}  // namespace

void define_merger(OperatorTable& table, std::string name, void (*lower)(Lowering&)) {
  define(table, {.name = std::move(name),
                 .types = merger_types,
                 .factors = merger_factors,
                 .lower = lower,
                 .writes = 2});
}

void define_effects(OperatorTable& table) {
  define(table, {.name = "koila::store",
                 .types =
                     [](const Typing& s) {
                       s.operands(2, 2);
                       s.same(s.in(0).shape, s.in(1).shape);
                       if (std::ranges::count(kMerges, s.get<std::string>("merge")) == 0) {
                         fail("it cannot merge in that way");
                       }
                       return Types{};
                     },
                 .factors = [](const Signature& s) { return s.parallel(s.in(0).shape); },
                 .builtin = Builtin::store,
                 .writes = 1});
  // Room for a value that a sweep writes in chunks.
  define(table,
         {.name = "koila::empty",
          .types =
              [](const Typing& s) { return Types{{s.get<DType>("dtype"), s.get<Shape>("shape")}}; },
          .builtin = Builtin::empty});
  define(table, {.name = "koila::sweep", .types = sweep_types, .builtin = Builtin::sweep});
  // Hands the output leaves to the caller, and gives their gradients. If there are several,
  // a last result is true for each output that the caller's loss did not use.
  define(table, {.name = "koila::pause",
                 .types =
                     [](const Typing& s) {
                       Types types;
                       for (std::size_t i = 0; i < s.arity(); ++i) types.push_back(s.in(i));
                       if (s.arity() > 1) types.push_back({DType::boolean, {std::ssize(types)}});
                       return types;
                     },
                 .whole = "hands it to the caller's loss",
                 .builtin = Builtin::pause,
                 .after_writes = true});
}

void store(Expr target, Expr x, Sink merge) {
  const std::string name(kMerges.at(static_cast<std::size_t>(merge)));
  x.builder->nodes("koila::store", {target, x}, {{"merge", name}});
}

std::optional<Sink> merge_of(const Node& node) {
  if (!node.op->is(Builtin::store)) return std::nullopt;
  const auto& name = std::get<std::string>(node.attributes.at("merge"));
  return static_cast<Sink>(std::ranges::find(kMerges, name) - kMerges.begin());
}

}  // namespace koila
