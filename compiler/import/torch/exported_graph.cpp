#include "compiler/import/torch/exported_graph.h"

#include <algorithm>
#include <limits>
#include <set>

#include "runtime/support/fail.h"

namespace koila {
namespace {

using Json = nlohmann::json;

double real(const Json& json) {
  if (!json.is_string()) return json.get<double>();
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  return json == "Infinity"    ? kInfinity
         : json == "-Infinity" ? -kInfinity
                               : std::numeric_limits<double>::quiet_NaN();
}

/// "torch.ops.aten.add.Tensor" is "aten::add", and so is "_operator.add".
std::string operator_name(const std::string& target) {
  static const std::map<std::string, std::string> python{{"_operator.truediv", "aten::div"},
                                                         {"_operator.mod", "aten::remainder"},
                                                         {"_operator.and_", "aten::__and__"},
                                                         {"_operator.or_", "aten::__or__"},
                                                         {"_operator.getitem", "aten::__getitem__"},
                                                         {"torch.sym_max", "prim::max"},
                                                         {"torch.sym_min", "prim::min"},
                                                         {"torch.sym_int", "aten::Int"},
                                                         {"torch.sym_float", "aten::Float"},
                                                         {"torch.sym_not", "aten::__not__"}};
  if (python.contains(target)) return python.at(target);
  if (target.starts_with("_operator.") || target.starts_with("math."))
    return "aten::" + target.substr(target.find('.') + 1);
  const std::size_t dot = target.find('.', 10);
  // "prim::" is for TorchScript's own nodes, whose form LibTorch has checked.
  if (target.starts_with("prim::") || target.starts_with("torch.ops.prim.")) {
    if (target.starts_with("torch.ops.prim.device.")) return "prim::device";
    fail("the operator ", target, " is not supported");
  }
  if (!target.starts_with("torch.ops.") || dot == std::string::npos) return target;
  return target.substr(10, dot - 10) +
         "::" + target.substr(dot + 1, target.find('.', dot + 1) - dot - 1);
}

/// A result's type, if it is one that PyTorch's default type can be.
std::optional<DType> floating_result(const Json& node, const Json& graph) {
  const Json& outputs = node.at("outputs");
  if (outputs.empty() || !outputs[0].contains("as_tensor")) return {};
  const std::string name = outputs[0].at("as_tensor").at("name");
  if (!graph.contains("tensor_values") || !graph.at("tensor_values").contains(name)) return {};
  const std::int64_t code = scalar_type(graph.at("tensor_values").at(name).at("dtype"));
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    if (code == aten_code(dtype)) return dtype;
  }
  return {};
}

class GraphReader {
 public:
  explicit GraphReader(Variables& variables) : variables_(&variables) {}

  AtenValue value(const Json& json) {
    const auto [kind, held] = choice(json);
    if (kind == "as_tensor") return {variables_->named(held.at("name"))};
    if (kind == "as_name") return {variables_->named(held)};
    if (kind == "as_int") return {Size(integer(held))};
    if (kind == "as_float") return {real(held)};
    if (kind == "as_bool") return {held.get<bool>()};
    if (kind == "as_string") return {held.get<std::string>()};
    if (kind == "as_scalar_type") return {Size(scalar_type(held))};
    if (kind == "as_none" || kind == "as_device" || kind == "as_layout" ||
        kind == "as_memory_format")
      return {};
    if (held.is_object() && (kind.starts_with("as_sym_") || kind == "as_optional_tensor"))
      return value(held);
    if (!held.is_array() || !kind.ends_with("s"))
      fail("arguments of the kind ", kind, " are not supported");
    std::vector<AtenValue> items;
    for (const Json& item : held) items.push_back(value({{kind.substr(0, kind.size() - 1), item}}));
    return list_of(std::move(items));
  }

  void add_nodes(const Json& graph, AtenBlock& block) {
    for (const Json& json : graph.at("nodes")) {
      AtenNode node{operator_name(json.at("target")), source_of(json)};
      if (node.op == "aten::_assert_scalar" || node.op.starts_with("aten::sym_constrain_range"))
        continue;
      for (const Json& input : json.at("inputs")) {
        if (input.at("arg").contains("as_graph")) {
          node.blocks.push_back(inner_block(input.at("arg").at("as_graph").at("graph")));
        } else {
          node.arguments.push_back({input.at("name"), value(input.at("arg"))});
        }
      }
      node.result_dtype = floating_result(json, graph);
      add_results(json.at("outputs"), node);
      if (!node.blocks.empty()) adapt_control(node);
      block.nodes.push_back(std::move(node));
      if (!json.at("target").get<std::string>().starts_with("torch.ops."))
        arithmetic_.insert(block.nodes.size() - 1);
    }
    for (const Json& output : graph.at("outputs")) block.outputs.push_back(value(output));
    remove_checks(block);
  }

 private:
  AtenBlock inner_block(const Json& graph) {
    Variables own{variables_->count};
    GraphReader reader(own);
    AtenBlock block;
    for (const Json& input : graph.at("inputs"))
      block.inputs.push_back(reader.result(reader.value(input)));
    reader.add_nodes(graph, block);
    return block;
  }

  AtenVariable result(const AtenValue& value) {
    return value.as<AtenVariable>() != nullptr ? *value.as<AtenVariable>()
                                               : AtenVariable{(*variables_->count)++};
  }

  void add_results(const Json& outputs, AtenNode& node) {
    node.unpacks = outputs.size() > 1;
    for (const Json& output : outputs) {
      const AtenValue held = value(output);
      const auto* list = held.as<std::shared_ptr<AtenList>>();
      node.unpacks = node.unpacks || list != nullptr;
      for (const AtenValue& each : list != nullptr ? (*list)->items : std::vector{held})
        node.results.push_back(result(each));
    }
  }

  /// torch.cond, and the blocks of `with torch.no_grad()` and `with torch.autocast(enabled=False)`.
  static void adapt_control(AtenNode& node) {
    std::vector<AtenArgument>& arguments = node.arguments;
    const auto is_off = [&](std::size_t i) {
      return i < arguments.size() && arguments[i].value.as<bool>() != nullptr &&
             !*arguments[i].value.as<bool>();
    };
    if (node.op == "higher_order::cond" && arguments.size() == 2) {
      const AtenValue operands = arguments[1].value;
      if (operands.as<std::shared_ptr<AtenList>>() == nullptr) return;
      arguments.pop_back();
      for (const AtenValue& each : (*operands.as<std::shared_ptr<AtenList>>())->items)
        arguments.push_back({"", each});
      node.op = "prim::If";
    } else if (node.op == "higher_order::wrap_with_autocast" && is_off(2) &&
               arguments.size() >= 4) {
      arguments.erase(arguments.begin(), arguments.begin() + 4);
      node.op = "prim::Call";
    } else if (node.op == "higher_order::wrap_with_set_grad_enabled" && is_off(0)) {
      arguments.erase(arguments.begin());
      node.op = "prim::NoGrad";
    }
  }

  static void mark(const AtenValue& value, std::set<std::size_t>& read) {
    if (const auto* variable = value.as<AtenVariable>()) read.insert(variable->id);
    if (const auto* list = value.as<std::shared_ptr<AtenList>>()) {
      for (const AtenValue& item : (*list)->items) mark(item, read);
    }
  }

  /// Arithmetic that only fed an assertion would ask for sizes that depend on the data.
  void remove_checks(AtenBlock& block) const {
    std::set<std::size_t> read;
    for (const AtenValue& output : block.outputs) mark(output, read);
    std::vector<AtenNode> kept;
    for (std::size_t i = block.nodes.size(); i-- > 0;) {
      AtenNode& node = block.nodes[i];
      if (arithmetic_.contains(i) &&
          std::ranges::none_of(node.results, [&](auto x) { return read.contains(x.id); }))
        continue;
      for (const AtenArgument& argument : node.arguments) mark(argument.value, read);
      kept.push_back(std::move(node));
    }
    block.nodes.assign(std::make_move_iterator(kept.rbegin()),
                       std::make_move_iterator(kept.rend()));
  }

  Variables* variables_;
  std::set<std::size_t> arithmetic_;  // positions of nodes
};

}  // namespace

std::pair<std::string, const Json&> choice(const Json& json) {
  if (!json.is_object() || json.size() != 1) fail("its graph has a value of no single kind");
  return {json.begin().key(), json.begin().value()};
}

std::int64_t integer(const Json& json) {
  if (!json.is_number_integer())
    fail("its graph has ", json.type_name(), " where an integer belongs");
  return json.get<std::int64_t>();
}

std::int64_t scalar_type(const Json& json) {
  const std::int64_t code = integer(json);
  return code == 13 ? aten_code(DType::bf16) : std::max<std::int64_t>(code, 0) - 1;
}

std::string source_of(const Json& node) {
  // The stack is "key,path,class;key,path,class".
  const std::string stack = node.at("metadata").value("nn_module_stack", "");
  const std::size_t start = stack.find(',', stack.rfind(';') + 1) + 1;
  const std::string path = stack.substr(start, stack.find(',', start) - start);
  const std::string name =
      node.value("name", Json()).is_string() ? node.at("name") : node.at("target");
  return path.empty() ? name : path + "/" + name;
}

AtenVariable Variables::named(const std::string& name) {
  const auto [found, added] = ids.try_emplace(name, *count);
  if (added) ++*count;
  return {found->second};
}

void read_nodes(const Json& graph, Variables& variables, AtenBlock& block) {
  GraphReader(variables).add_nodes(graph, block);
}

}  // namespace koila
