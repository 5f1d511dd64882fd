#include "tests/fuzz/parsers/changed_operand.h"

#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <vector>

namespace koila {
namespace {

using onnx::TensorProto;

constexpr std::int64_t kMostElements = 1 << 14;

class GraphEditor {
 public:
  GraphEditor(onnx::GraphProto& graph, std::mt19937& random) : graph_(&graph), random_(&random) {}

  void input_to_constant() {
    if (graph_->input().empty()) return;
    const int place = below(graph_->input_size());
    const auto& type = graph_->input(place).type().tensor_type();
    TensorProto& tensor = *graph_->add_initializer();
    tensor.set_name(graph_->input(place).name());
    tensor.set_data_type(type.elem_type());
    for (const auto& dim : type.shape().dim())
      tensor.add_dims(dim.has_dim_value() ? dim.dim_value() : 1 + below(3));
    fill(tensor);
    graph_->mutable_input()->DeleteSubrange(place, 1);
  }

  void constant_to_input() {
    if (graph_->initializer().empty()) return;
    const int place = below(graph_->initializer_size());
    const TensorProto& tensor = graph_->initializer(place);
    onnx::ValueInfoProto& input = *graph_->add_input();
    input.set_name(tensor.name());
    auto& type = *input.mutable_type()->mutable_tensor_type();
    type.set_elem_type(tensor.data_type());
    auto& shape = *type.mutable_shape();
    for (const std::int64_t size : tensor.dims()) shape.add_dim()->set_dim_value(size);
    graph_->mutable_initializer()->DeleteSubrange(place, 1);
  }

  void resize_input() {
    onnx::ValueInfoProto* input = any_of(*graph_->mutable_input());
    if (input == nullptr) return;
    auto& dims = *input->mutable_type()->mutable_tensor_type()->mutable_shape()->mutable_dim();
    auto* dim = any_of(dims);
    if (dim == nullptr || below(8) == 0) {
      dims.Add()->set_dim_value(1);
    } else if (below(8) == 0) {
      dims.RemoveLast();
    } else if (below(2) == 0) {
      dim->set_dim_param(std::array{"batch", "length", ""}.at(below(3)));
    } else {
      dim->set_dim_value(below(4));
    }
  }

  void resize_constant() {
    TensorProto* tensor = any_of(*graph_->mutable_initializer());
    if (tensor == nullptr) return;
    if (std::int64_t* size = any_of(*tensor->mutable_dims())) *size = below(4);
    fill(*tensor);
  }

  void replace_operand() {
    onnx::NodeProto* node = any_of(*graph_->mutable_node());
    std::string* operand = node != nullptr ? any_of(*node->mutable_input()) : nullptr;
    if (operand == nullptr) return;
    *operand = below(2) == 0 ? "" : node->input(below(node->input_size()));
  }

  void change_attribute() {
    constexpr std::array<std::int64_t, 8> kNumbers{0, 1, 2, 3, -1, -4, INT64_MAX, INT64_MIN};
    onnx::NodeProto* node = any_of(*graph_->mutable_node());
    onnx::AttributeProto* attribute =
        node != nullptr ? any_of(*node->mutable_attribute()) : nullptr;
    if (attribute == nullptr) return;
    const std::int64_t number = kNumbers.at(below(kNumbers.size()));
    if (attribute->has_i()) attribute->set_i(number);
    if (std::int64_t* item = any_of(*attribute->mutable_ints())) *item = number;
  }

 private:
  int below(std::size_t count) { return static_cast<int>((*random_)() % count); }

  template <class List>
  List::value_type* any_of(List& list) {
    return list.empty() ? nullptr : &list[below(list.size())];
  }

  /// With small whole numbers. Equal ones become a literal, which takes other paths than a weight.
  void fill(TensorProto& tensor) {
    std::int64_t count = 1;
    for (const std::int64_t size : tensor.dims())
      count = std::min(count * std::clamp<std::int64_t>(size, 0, kMostElements), kMostElements);
    TensorProto filled;
    filled.set_name(tensor.name());
    filled.set_data_type(tensor.data_type());
    *filled.mutable_dims() = tensor.dims();
    const int first = below(3);
    const int spread = 1 + below(2);
    for (std::int64_t i = 0; i < count; ++i) {
      const int number = first + below(spread);
      if (tensor.data_type() == TensorProto::FLOAT) {
        filled.add_float_data(static_cast<float>(number));
      } else if (tensor.data_type() == TensorProto::DOUBLE) {
        filled.add_double_data(number);
      } else if (tensor.data_type() == TensorProto::INT64) {
        filled.add_int64_data(number);
      } else {
        filled.add_int32_data(number);
      }
    }
    tensor = filled;
  }

  onnx::GraphProto* graph_;
  std::mt19937* random_;
};

}  // namespace

std::string with_operand_changed(std::string_view model, std::mt19937& random) {
  onnx::ModelProto proto;
  if (!proto.ParseFromArray(model.data(), static_cast<int>(model.size())))
    return std::string(model);
  constexpr std::array kEdits{&GraphEditor::input_to_constant, &GraphEditor::constant_to_input,
                              &GraphEditor::resize_input,      &GraphEditor::resize_constant,
                              &GraphEditor::replace_operand,   &GraphEditor::change_attribute};
  GraphEditor editor(*proto.mutable_graph(), random);
  (editor.*kEdits.at(random() % kEdits.size()))();
  return proto.SerializeAsString();
}

}  // namespace koila
