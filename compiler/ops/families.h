#pragma once

#include "compiler/ir/operator.h"

namespace koila {

void define_convolutions(OperatorTable& table);
void define_effects(OperatorTable& table);
void define_indexing(OperatorTable& table);
void define_matmul(OperatorTable& table);
void define_opaque(OperatorTable& table);
void define_pointwise(OperatorTable& table);
void define_pooling(OperatorTable& table);
void define_reductions(OperatorTable& table);
void define_rows(OperatorTable& table);
void define_slide(OperatorTable& table);
void define_sources(OperatorTable& table);
void define_taps(OperatorTable& table);
void define_suppression(OperatorTable& table);
void define_views(OperatorTable& table);

}  // namespace koila
