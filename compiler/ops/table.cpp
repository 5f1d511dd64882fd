#include "compiler/ir/operator.h"

#include "compiler/ops/families.h"

namespace koila {

const OperatorTable& operators() {
  static const OperatorTable table = [] {
    OperatorTable all;
    define_attention(all);
    define_collectives(all);
    define_convolutions(all);
    define_ctc(all);
    define_effects(all);
    define_grouped_matmul(all);
    define_indexing(all);
    define_matmul(all);
    define_opaque(all);
    define_pointwise(all);
    define_pooling(all);
    define_pullback(all);
    define_quantized_lstm(all);
    define_reductions(all);
    define_rows(all);
    define_slide(all);
    define_sources(all);
    define_taps(all);
    define_suppression(all);
    define_views(all);
    return all;
  }();
  return table;
}

const Operator& find_operator(std::string_view name) {
  const auto found = operators().find(name);
  if (found == operators().end()) fail("there is no operator ", name);
  return found->second;
}

}  // namespace koila
