#pragma once

#include "compiler/ir/operator.h"

namespace koila {

/// An operator for a rule `merge`. Its operands are two totals, which it writes, and one chunk's
/// two results. They have one shape, but along the attribute "dim" if there is one.
void define_merger(OperatorTable& table, std::string name, void (*lower)(Lowering&));

void define_attention(OperatorTable& table);
void define_collectives(OperatorTable& table);
void define_convolutions(OperatorTable& table);
void define_ctc(OperatorTable& table);
void define_effects(OperatorTable& table);
void define_grouped_matmul(OperatorTable& table);
void define_indexing(OperatorTable& table);
void define_matmul(OperatorTable& table);
void define_opaque(OperatorTable& table);
void define_pointwise(OperatorTable& table);
void define_pooling(OperatorTable& table);
void define_pullback(OperatorTable& table);
void define_quantized_lstm(OperatorTable& table);
void define_reductions(OperatorTable& table);
void define_rows(OperatorTable& table);
void define_slide(OperatorTable& table);
void define_sources(OperatorTable& table);
void define_taps(OperatorTable& table);
void define_suppression(OperatorTable& table);
void define_views(OperatorTable& table);

}  // namespace koila
