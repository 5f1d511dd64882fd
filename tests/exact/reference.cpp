#include "tests/exact/reference.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <doctest/doctest.h>

#include <algorithm>

#include "compiler/ir/operator.h"
#include "runtime/kernels/tensor_types.h"
#include "tests/exact/attention_reference.h"

namespace koila {
namespace {

using Tensors = std::vector<at::Tensor>;
using Ints = std::vector<std::int64_t>;

/// A node with its operands.
struct Use : Signature {
  const Bindings& sizes;
  Tensors x;

  [[nodiscard]] Ints ints(std::string_view name) const { return evaluate(get<Shape>(name), sizes); }
  [[nodiscard]] std::int64_t size(std::string_view name) const {
    return get<Size>(name).evaluate(sizes);
  }
  [[nodiscard]] std::optional<at::Tensor> third() const {
    return x.size() > 2 ? std::optional(x[2]) : std::nullopt;
  }
};
using U = const Use&;

Tensors call_boxed(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  op.callBoxed(stack);
  Tensors results;
  for (const c10::IValue& result : stack) results.push_back(result.toTensor());
  return results;
}

/// The ATen function of the operator's name. Its tensors are the operands, and its other arguments
/// are the attributes of their names.
Tensors aten_namesake(U u) {
  const Node& node = u.node();
  const Tensors operands = node.op->opcode ? at::broadcast_tensors(u.x) : u.x;
  for (const char* overload : {"Tensor", "Tensor_Tensor", "self", ""}) {
    const auto op = c10::Dispatcher::singleton().findSchema({node.op->name, overload});
    if (!op) continue;
    torch::jit::Stack stack;
    std::size_t next = 0;
    for (const c10::Argument& parameter : op->schema().arguments()) {
      const auto given = node.attributes.find(parameter.name());
      if (parameter.type()->kind() == c10::TypeKind::TensorType) {
        stack.emplace_back(operands.at(next++));
      } else if (given == node.attributes.end()) {
        stack.push_back(parameter.default_value().value());
      } else if (std::holds_alternative<Shape>(given->second)) {
        stack.emplace_back(u.ints(given->first));
      } else if (std::holds_alternative<Size>(given->second)) {
        stack.emplace_back(u.size(given->first));
      } else if (std::holds_alternative<bool>(given->second)) {
        stack.emplace_back(u.get<bool>(given->first));
      } else {
        stack.emplace_back(u.get<double>(given->first));
      }
    }
    return call_boxed(*op, stack);
  }
  fail(node.op->name, " has no reference");
}

/// Gradients of a convolution, from autograd's of the forward one.
at::Tensor conv_gradient(U u, bool of_input) {
  const at::Tensor blank = at::zeros(u.ints("shape"), u.x[0].options());
  const auto all = at::convolution_backward(
      u.x[of_input ? 0 : 1], of_input ? blank : u.x[0], of_input ? u.x[1] : blank, std::nullopt,
      u.ints("stride"), u.ints("padding"), u.ints("dilation"), false, Ints(u.x[0].dim() - 2, 0),
      u.size("groups"), {true, true, false});
  return of_input ? std::get<0>(all) : std::get<1>(all);
}

at::Tensor take_taps(U u) {
  const at::Tensor rows = u.x[0].movedim(u.dim(), -1);
  const at::Tensor taps = rows.index_select(-1, u.x[1].flatten()).unflatten(-1, u.x[1].sizes());
  return (u.x.size() > 2 ? (taps * u.x[2]).sum(-1) : taps.squeeze(-1)).movedim(-1, u.dim());
}

/// [rows, groups]: 1 where the row is in the group.
at::Tensor membership(U u, std::int64_t groups) {
  return (u.x[2].unsqueeze(1) == at::arange(groups)).to(u.x[0].scalar_type());
}

at::Tensor literal(U u) {
  const Scalar value = literal_of(u.node());
  const at::Scalar number = std::holds_alternative<double>(value)
                                ? at::Scalar(std::get<double>(value))
                                : at::Scalar(std::get<Size>(value).evaluate(u.sizes));
  return at::full(u.ints("shape"), number, scalar_type_of(u.out().dtype));
}

/// The kernel itself, whole. Its own tests say that it is uniform.
at::Tensor noise(U u) {
  at::Tensor out = at::empty(evaluate(u.out().shape, u.sizes));
  call_boxed(c10::Dispatcher::singleton().findSchemaOrThrow("koila::uniform", ""),
             {out, u.x[0], u.x[1].contiguous(), u.x[2], u.size("stream")});
  return out;
}

at::Tensor suppressed(U u) {
  const at::Tensor low = u.x[1].narrow(-1, 0, 2);
  const at::Tensor high = u.x[1].narrow(-1, 2, 2);
  const at::Tensor area = (high - low).prod(-1);
  const at::Tensor both = (high.unsqueeze(-2).minimum(high.unsqueeze(-3)) -
                           low.unsqueeze(-2).maximum(low.unsqueeze(-3)))
                              .relu()
                              .prod(-1);
  const at::Tensor clash =
      both / (area.unsqueeze(-1) + area.unsqueeze(-2) - both) > u.get<double>("threshold");
  at::Tensor kept = at::zeros_like(u.x[0]);
  for (std::int64_t i = 0; i < kept.size(-1); ++i) {
    kept.select(-1, i).copy_(u.x[0].select(-1, i) & ~(kept & clash.select(-1, i)).any(-1) &
                             (kept.sum(-1) < u.size("limit")));
  }
  return kept;
}

Tensors quantized_lstm_steps(U u) {
  Tensors states{u.x[3]};
  at::Tensor cell = u.x[4];
  for (const at::Tensor& input : u.x[0].unbind()) {
    const at::Tensor low = states.back().min().clamp_max(0);
    const at::Tensor scale = (states.back().max().clamp_min(0) - low) / 255;
    const at::Tensor zero = (-low / scale).round();
    const at::Tensor rounded =
        (((states.back() / scale).round() + zero).clamp(0, 255) - zero) * scale;
    const Tensors gates = (input + rounded.mm(u.x[1] * u.x[2])).chunk(4, 1);
    cell = gates[2].sigmoid() * cell + gates[0].sigmoid() * gates[3].tanh();
    states.push_back(gates[1].sigmoid() * cell.tanh());
  }
  return {at::stack(states).slice(0, 1), cell};
}

const std::map<std::string, Tensors (*)(U)>& references() {
  using T = Tensors;
  static const std::map<std::string, T (*)(U)> table{
      {"aten::amax", [](U u) { return T{u.x[0].amax(u.ints("dims"), true)}; }},
      {"aten::amin", [](U u) { return T{u.x[0].amin(u.ints("dims"), true)}; }},
      {"aten::arange", [](U u) { return T{at::arange(u.size("end"))}; }},
      {"aten::cat", [](U u) { return T{at::cat(u.x, u.dim())}; }},
      {"aten::cumsum", [](U u) { return T{u.x[0].cumsum(u.dim(), u.x[0].scalar_type())}; }},
      {"aten::div",
       [](U u) {
         return T{u.x[0].is_floating_point() ? u.x[0] / u.x[1] : at::div(u.x[0], u.x[1], "trunc")};
       }},
      {"aten::expand", [](U u) { return T{u.x[0].expand(u.ints("shape"))}; }},
      {"aten::full", [](U u) { return T{literal(u)}; }},
      {"aten::gelu_tanh", [](U u) { return T{at::gelu(u.x[0], "tanh")}; }},
      {"aten::gelu_tanh_backward",
       [](U u) { return T{at::gelu_backward(u.x[0], u.x[1], "tanh")}; }},
      {"aten::matmul",
       [](U u) {
         return T{u.x.size() > 2 ? u.x[0].matmul(u.x[1]) + u.x[2] : u.x[0].matmul(u.x[1])};
       }},
      {"aten::narrow",
       [](U u) { return T{u.x[0].narrow(u.dim(), u.size("start"), u.size("length"))}; }},
      {"aten::relu_backward", [](U u) { return T{at::threshold_backward(u.x[0], u.x[1], 0)}; }},
      {"aten::softmax", [](U u) { return T{u.x[0].softmax(u.dim())}; }},
      {"aten::split", [](U u) { return u.x[0].split_with_sizes(u.ints("lengths"), u.dim()); }},
      {"aten::sum", [](U u) { return T{u.x[0].sum(u.ints("dims"), true, u.x[0].scalar_type())}; }},
      {"aten::to", [](U u) { return T{u.x[0].to(scalar_type_of(u.out().dtype))}; }},
      {"aten::topk",
       [](U u) {
         const auto [values, indices] =
             u.x[0].sort(std::optional(true), u.dim(), u.get<bool>("largest"));
         return T{values.narrow(u.dim(), 0, u.size("k")), indices.narrow(u.dim(), 0, u.size("k"))};
       }},
      {"koila::attention", [](U u) { return attention_reference(u, u.x); }},
      {"koila::avg_pool",
       [](U u) {
         return T{at::avg_pool2d(u.x[0], u.ints("kernel"), u.ints("stride"), u.ints("padding"),
                                 u.get<bool>("ceil_mode"), u.get<bool>("count_padding"))};
       }},
      {"koila::conv",
       [](U u) {
         return T{at::convolution(u.x[0], u.x[1], u.third(), u.ints("stride"), u.ints("padding"),
                                  u.ints("dilation"), false, Ints(u.x[0].dim() - 2, 0),
                                  u.size("groups"))};
       }},
      {"koila::conv_input_grad", [](U u) { return T{conv_gradient(u, true)}; }},
      {"koila::conv_weight_grad", [](U u) { return T{conv_gradient(u, false)}; }},
      {"koila::ctc_loss",
       [](U u) {
         return T{at::ctc_loss(u.x[0], u.x[1], u.x[2], u.x[3], u.size("blank"), at::Reduction::None,
                               u.flag("zero_infinity"))};
       }},
      {"koila::custom_gradient",
       [](U u) {
         const at::Tensor moved = u.x[1] * u.x[2].detach();
         return T{u.x[0].detach() + (moved - moved.detach())};
       }},
      {"koila::extremes", [](U u) { return T{u.x[0] == u.x[0].amax(u.ints("dims"), true)}; }},
      {"koila::grouped_matmul",
       [](U u) {
         return T{at::einsum("mk,gkn,mg->mn", {u.x[0], u.x[1], membership(u, u.x[1].size(0))})};
       }},
      {"koila::grouped_outer",
       [](U u) {
         return T{at::einsum("mk,mn,mg->gkn", {u.x[0], u.x[1], membership(u, u.size("groups"))})};
       }},
      {"koila::masked_matmul",
       [](U u) {
         const at::Tensor mask = u.x[2].unsqueeze(1);
         if (u.get<bool>("summed")) return T{u.x[0].mm(u.x[1] * mask)};
         return T{(u.x.size() > 3 ? u.x[3].addmm(u.x[0], u.x[1]) : u.x[0].mm(u.x[1])) * mask};
       }},
      {"koila::max_pool",
       [](U u) {
         const auto [values, indices] = at::max_pool2d_with_indices(
             u.x[0], u.ints("kernel"), u.ints("stride"), u.ints("padding"), u.ints("dilation"),
             u.get<bool>("ceil_mode"));
         return T{values, indices.to(at::kInt)};
       }},
      {"koila::moments",
       [](U u) {
         const auto mean = [&](const at::Tensor& x) {
           return u.dims().empty() ? x : x.mean(u.ints("dims"), true);
         };
         return T{mean(u.x[0]), mean((u.x[0] - mean(u.x[0])).square())};
       }},
      {"koila::opaque", [](U u) { return T{at::atan2(u.x[0], u.x[1])}; }},  // its one sample
      {"koila::put",
       [](U u) {
         return T{at::zeros(u.ints("shape"), u.x[0].options())
                      .index_add(u.dim(), u.x[1].flatten(), u.x[0])};
       }},
      {"koila::scatter_amax",
       [](U u) { return T{u.x[2].scatter_reduce(u.dim(), u.x[1], u.x[0], "amax")}; }},
      {"koila::scatter_amin",
       [](U u) { return T{u.x[2].scatter_reduce(u.dim(), u.x[1], u.x[0], "amin")}; }},
      {"koila::scatter_sum",
       [](U u) {
         return T{
             at::zeros(u.ints("shape"), u.x[0].options()).scatter_add(u.dim(), u.x[1], u.x[0])};
       }},
      {"koila::slide",
       [](U u) {
         const std::int64_t offset = u.size("offset");
         const at::Tensor rows = u.x[0].movedim(u.dim(), -1);
         const Ints amounts{-offset, u.size("length") + offset - rows.size(-1)};
         return T{at::constant_pad_nd(rows, amounts, u.get<double>("border")).movedim(-1, u.dim())};
       }},
      {"koila::quantized_lstm", quantized_lstm_steps},
      {"koila::suppress", [](U u) { return T{suppressed(u)}; }},
      {"koila::take", [](U u) { return T{take_taps(u)}; }},
      {"koila::uniform", [](U u) { return T{noise(u)}; }},
  };
  return table;
}

Tensors evaluate_graph(const Graph& graph, const NamedTensors& leaves) {
  const Bindings sizes = hints_of(graph);
  Tensors values(graph.types.size());
  for (const Leaf& leaf : graph.leaves) {
    at::Tensor value =
        leaf.role == Role::seed ? at::zeros({2}, at::kLong) : leaves.at(leaf.name).clone();
    const bool varies = leaf.role == Role::input || leaf.role == Role::parameter;
    values[index(leaf.value)] = value.requires_grad_(varies && value.is_floating_point());
  }
  for (const Node& node : graph.nodes) {
    Use use{{graph, node}, sizes};
    for (const ValueId operand : node.operands) use.x.push_back(values[index(operand)]);
    const auto known = references().find(node.op->name);
    const Tensors results = known != references().end() ? known->second(use) : aten_namesake(use);
    for (std::size_t i = 0; i < node.results.size(); ++i) {
      INFO("the type of ", node.op->name);
      REQUIRE(dtype_of(results.at(i).scalar_type()) == graph.type(node.results[i]).dtype);
      REQUIRE(results[i].sizes().vec() == evaluate(graph.type(node.results[i]).shape, sizes));
      values[index(node.results[i])] = results[i];
    }
  }
  return values;
}

}  // namespace

NamedTensors random_leaves(const Graph& graph, std::uint64_t seed, double low, double high) {
  const at::Generator generator = at::detail::createCPUGenerator(seed);
  NamedTensors leaves;
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.role == Role::seed) continue;
    const Type& type = graph.type(leaf.value);
    at::Tensor value = at::empty(evaluate(type.shape, hints_of(graph)), scalar_type_of(type.dtype));
    leaves[leaf.name] = is_floating(type.dtype)
                            ? value.uniform_(leaf.role == Role::state ? 0.5 : low, high, generator)
                            : value.random_(type.dtype == DType::boolean ? 2 : 3, generator);
  }
  return leaves;
}

NamedTensors reference_step(const Graph& graph, NamedTensors& leaves, bool backward) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  const Tensors values = evaluate_graph(graph, leaves);
  NamedTensors wanted;
  at::Tensor loss = at::zeros({}, at::kDouble);
  for (const auto& [name, id] : graph.outputs) {
    const at::Tensor& value = values[index(id)];
    const bool is_loss = backward && graph.outputs.size() == 1 && value.dim() == 0;
    wanted[is_loss ? "loss" : "output/" + name] = value.detach();
    if (is_loss) {
      loss = value;
    } else if (backward && value.is_floating_point()) {
      leaves["grad/" + name] = at::empty(value.sizes(), value.options()).uniform_(-1, 1, generator);
      loss = loss + (value * leaves["grad/" + name]).sum();
    }
  }
  for (const auto& [name, id] : graph.updates) wanted["state/" + name] = values[index(id)].detach();
  if (loss.requires_grad()) loss.backward();
  for (const Leaf& leaf : graph.leaves) {
    const at::Tensor& value = values[index(leaf.value)];
    if (value.requires_grad() && value.grad().defined()) wanted["grad/" + leaf.name] = value.grad();
  }
  return wanted;
}

void check_close(const NamedTensors& actual, const NamedTensors& wanted, double tolerance) {
  const auto norm = [](const at::Tensor& x) { return x.to(at::kDouble).norm().item<double>(); };
  double largest = 0;
  for (const auto& [name, value] : wanted)
    largest = std::max(largest, name.starts_with("grad/") ? norm(value) : 0);
  for (const auto& entry : wanted) {
    const std::string& name = entry.first;
    const at::Tensor& value = entry.second;
    INFO(name);
    REQUIRE(actual.contains(name));
    REQUIRE(actual.at(name).sizes() == value.sizes());
    REQUIRE(dtype_of(actual.at(name).scalar_type()) == dtype_of(value.scalar_type()));
    const double scale =
        std::max({norm(value), name.starts_with("grad/") ? largest / 10 : 0, 1e-2});
    CHECK(norm(actual.at(name).to(at::kCPU, at::kDouble) - value.to(at::kDouble)) <=
          tolerance * scale);
  }
}

NamedTensors with_role(const Graph& graph, const NamedTensors& leaves, bool weights) {
  NamedTensors chosen;
  for (const auto& [name, value] : leaves) {
    const auto leaf = std::ranges::find(graph.leaves, name, &Leaf::name);
    if ((leaf != graph.leaves.end() && is_weight(leaf->role)) == weights) chosen[name] = value;
  }
  return chosen;
}

}  // namespace koila
