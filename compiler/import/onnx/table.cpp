#include "compiler/import/onnx/call.h"
#include "compiler/import/onnx/data_sizes.h"

namespace koila {

const OnnxTable& onnx_table() {
  static const OnnxTable all = [] {
    OnnxTable table;
    add_onnx_attention(table);
    add_onnx_control(table);
    add_onnx_data_sizes(table);
    add_onnx_fused_attention(table);
    add_onnx_fused_layers(table);
    add_onnx_indexing(table);
    add_onnx_layers(table);
    add_onnx_ml(table);
    add_onnx_packed_weights(table);
    add_onnx_pointwise(table);
    add_onnx_quantization(table);
    add_onnx_reductions(table);
    add_onnx_sampling(table);
    add_onnx_shapes(table);
    add_onnx_signals(table);
    add_onnx_trees(table);
    add_onnx_windows(table);
    return table;
  }();
  return all;
}

}  // namespace koila
