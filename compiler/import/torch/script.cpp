#include "compiler/import/torch/script.h"

#include <caffe2/serialize/in_memory_adapter.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "compiler/import/context/intent.h"
#include "compiler/import/torch/shared_storage.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

namespace jit = torch::jit;
using caffe2::serialize::PyTorchStreamReader;

constexpr int kMaxBlockNesting = 128;

DType dtype_of(const at::Tensor& tensor) {
  return aten_dtype(static_cast<std::int64_t>(tensor.scalar_type()));
}

StoredTensor stored(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !tensor.is_cpu()) fail("only dense tensors are supported");
  const auto owner = std::make_shared<const c10::Storage>(tensor.storage());
  const Blob storage{{static_cast<const std::byte*>(owner->data()), owner->nbytes()}, owner};
  return read_strided(stored_type(dtype_of(tensor), tensor.sizes().vec()), storage,
                      tensor.storage_offset(), tensor.strides().vec());
}

std::string child(const std::string& path, const std::string& name) {
  return path.empty() ? name : path + "." + name;
}

/// False for a kind that no supported operator takes.
bool is_plain(const c10::IValue& held) {
  return held.isNone() || held.isDevice() || held.isTensor() || held.isBool() || held.isInt() ||
         held.isDouble() || held.isString() || held.isEnum() || held.isObject() || held.isList() ||
         held.isTuple() || held.isGenericDict();
}

class Converter {
 public:
  Converter(AtenProgram& program, bool inference) : program_(&program), inference_(inference) {}

  AtenVariable variable(const jit::Value* value) {
    return {variables_.try_emplace(value, variables_.size()).first->second};
  }

  AtenValue value(const c10::IValue& held, const std::string& path, Role role = Role::constant,
                  int depth = 0) {
    if (depth > kMaxBlockNesting) fail("its modules nest more than ", kMaxBlockNesting, " deep");
    if (!is_plain(held)) fail(path, " is a ", held.tagKind(), ", which is not supported");
    if (held.isTensor())
      return held.toTensor().defined() ? weight(held.toTensor(), path, role) : AtenValue();
    if (held.isBool()) return {held.toBool()};
    if (held.isInt()) return {Size(held.toInt())};
    if (held.isDouble()) return {held.toDouble()};
    if (held.isString()) return {held.toStringRef()};
    if (held.isEnum()) return {held.toEnumHolder()->name()};
    if (held.isObject()) return object(held.toObjectRef(), path, depth);
    AtenList list;
    const auto add = [&](const c10::IValue& item) {
      list.items.push_back(
          value(item, child(path, concat(list.items.size())), Role::constant, depth + 1));
    };
    if (held.isList()) {
      std::ranges::for_each(held.toListRef(), add);
    } else if (held.isTuple()) {
      for (const c10::IValue& item : held.toTupleRef().elements()) add(item);
    } else if (held.isGenericDict()) {
      for (const auto& entry : held.toGenericDict()) {
        list.keys.push_back(entry.key().isString() ? entry.key().toStringRef()
                                                   : concat(entry.key()));
        add(entry.value());
      }
    } else {
      return {};
    }
    return list_of(list.items, list.keys);
  }

  [[nodiscard]] std::vector<Placement> placements() const {
    std::vector<Placement> named = placements_;
    for (std::size_t i = 0; i < named.size(); ++i) named[i].name = program_->weights[i].name;
    return named;
  }

  AtenBlock block(const jit::Block& from) {
    AtenBlock result;
    for (const jit::Value* input : from.inputs()) result.inputs.push_back(variable(input));
    for (const jit::Node* each : from.nodes()) result.nodes.push_back(node(*each));
    for (const jit::Value* output : from.outputs()) result.outputs.push_back({variable(output)});
    return result;
  }

 private:
  AtenValue weight(const at::Tensor& tensor, const std::string& name, Role role) {
    if (role == Role::parameter && !tensor.requires_grad()) role = Role::constant;
    std::vector<AtenWeight>& weights = program_->weights;
    const auto [found, added] = weights_.try_emplace(tensor.unsafeGetTensorImpl(), weights.size());
    if (added) {
      const AtenVariable fresh{
          variables_.try_emplace(found->first, variables_.size()).first->second};
      weights.push_back({fresh, name, role, stored(tensor)});
      placements_.push_back({"", concat(tensor.storage().unsafeGetStorageImpl()),
                             tensor.storage_offset(), tensor.sizes().vec(),
                             tensor.strides().vec()});
    } else if (AtenWeight& first = weights[found->second];
               role != Role::constant && first.role == Role::constant) {
      first.name = name;  // it was met in a list before the attribute that names it
      first.role = role;
    } else if (role != Role::constant) {
      first.aliases.push_back(name);
    }
    return {weights[found->second].variable};
  }

  AtenValue object(const c10::ivalue::Object& held, const std::string& path, int depth) {
    const c10::ClassType& type = *held.type();
    AtenList list;
    for (std::size_t slot = 0; slot < type.numAttributes(); ++slot) {
      if (!is_plain(held.getSlot(slot))) continue;  // only reading it is an error
      const std::string& name = list.keys.emplace_back(type.getAttributeName(slot));
      const Role role = type.is_parameter(slot) ? Role::parameter
                        : type.is_buffer(slot)  ? Role::state
                                                : Role::constant;
      list.items.push_back(inference_ && name == "training"
                               ? AtenValue{false}
                               : value(held.getSlot(slot), child(path, name), role, depth + 1));
    }
    return list_of(list.items, list.keys);
  }

  static std::string source_of(const jit::Node& node, std::size_t number) {
    std::string path;
    if (const auto stack = node.callstack()) {
      for (const auto& frame : (*stack)->vec()) {
        const auto& module = std::get<2>(frame);
        if (module && module->instance_name() != "SELF")
          path = child(path, module->instance_name());
      }
    }
    return concat(path, path.empty() ? "" : "/", node.kind().toUnqualString(), "_", number);
  }

  AtenNode node(const jit::Node& from) {
    AtenNode result{from.kind().toQualString(), source_of(from, node_count_++)};
    const c10::FunctionSchema* schema = from.maybeSchema();
    const auto tuple = from.kind() == c10::prim::TupleConstruct
                           ? from.output()->type()->cast<c10::TupleType>()
                           : nullptr;
    for (std::size_t i = 0; i < from.inputs().size(); ++i) {
      if (tuple && tuple->schema()) {  // a named tuple is a dictionary that keeps its order
        result.op = "prim::DictConstruct";
        result.arguments.push_back({"", {tuple->schema()->arguments()[i].name()}});
      }
      const bool named = schema != nullptr && i < schema->arguments().size();
      result.arguments.push_back(
          {named ? schema->arguments()[i].name() : "", {variable(from.input(i))}});
    }
    if (from.kind() == c10::prim::GetAttr)
      result.arguments.push_back({"name", {from.s(c10::attr::name)}});
    if (from.kind() == c10::prim::Constant &&
        from.output()->type()->kind() != c10::TypeKind::FunctionType) {
      const c10::IValue& held = kept_.emplace_back(jit::toIValue(from.output()).value());
      result.arguments.push_back({"value", value(held, result.source)});
    }
    for (const jit::Value* output : from.outputs()) result.results.push_back(variable(output));
    result.unpacks = result.results.size() > 1 || from.kind() == c10::prim::ListUnpack ||
                     from.kind() == c10::prim::TupleUnpack;
    for (const jit::Block* inner : from.blocks()) result.blocks.push_back(block(*inner));
    return result;
  }

  AtenProgram* program_;
  bool inference_;
  std::size_t node_count_ = 0;
  std::unordered_map<const void*, std::size_t> variables_;
  std::unordered_map<const void*, std::size_t> weights_;
  std::vector<Placement> placements_;  // one for each weight
  std::vector<c10::IValue> kept_;      // tensors are told apart by their addresses
};

/// LibTorch would run these methods while it loads.
void refuse_custom_state(PyTorchStreamReader& reader) {
  for (const std::string& name : reader.getAllRecords()) {
    if (!name.starts_with("code/") || name.ends_with(".debug_pkl")) continue;
    const auto [data, size] = reader.getRecord(name);
    if (std::string_view(static_cast<const char*>(data.get()), size).find("__setstate__") !=
        std::string_view::npos) {
      fail("a module in ", name,
           " has a __setstate__ method, and Koila runs no code from a model's file");
    }
  }
}

/// The shapes that a trace was made with, which a file has from PyTorch 2.1 on.
std::vector<c10::IValue> traced_inputs(PyTorchStreamReader& reader) {
  if (!reader.hasRecord("traced_inputs.pkl")) return {};
  const auto methods =
      jit::readArchiveAndTensors("traced_inputs", "", "", {}, {}, at::Device(at::kMeta), reader)
          .toGenericDict();
  const auto found = methods.find("forward");
  return found == methods.end() ? std::vector<c10::IValue>() : found->value().toListRef().vec();
}

/// LibTorch loads only operators that it has a schema for. This lends it one of torchvision's, and
/// takes it back, since the program may load torchvision later.
class LentSchemas {
 public:
  LentSchemas() {
    if (!c10::Dispatcher::singleton().findSchema({"torchvision::nms", ""}))
      library_.def("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor");
  }

 private:
  static inline std::mutex mutex;
  std::scoped_lock<std::mutex> lock_{mutex};
  torch::Library library_{torch::Library::FRAGMENT, "torchvision", std::nullopt, __FILE__,
                          __LINE__};
};

struct Script {
  AtenProgram program;
  std::vector<Placement> placements;
};

Script convert(const jit::Module& module, const std::vector<c10::IValue>& traced,
               const ImportOptions& options) {
  if (!module.find_method("forward")) fail("the module has no method called forward");
  const jit::Method forward = module.get_method("forward");
  const std::shared_ptr<jit::Graph> graph = forward.graph()->copy();
  jit::Inline(*graph);

  AtenProgram program;
  Converter converter(program, options.inference);

  AtenNode call{"prim::Call",
                "forward",
                {{"self", converter.value(module._ivalue(), "")}},
                {converter.variable(nullptr)}};
  const std::vector<c10::Argument>& arguments = forward.function().getSchema().arguments();
  for (std::size_t i = 1; i < arguments.size(); ++i) {
    const c10::Argument& argument = arguments[i];
    if (argument.default_value() && !options.example.contains(argument.name())) {
      call.arguments.push_back({"", converter.value(*argument.default_value(), argument.name())});
      continue;
    }
    if (!c10::TensorType::get()->isSubtypeOf(*argument.type())) {
      fail("the input '", argument.name(), "' is a ", argument.type()->str(),
           ", and only tensors are supported");
    }
    DeclaredInput& input = program.inputs.emplace_back(DeclaredInput{argument.name()});
    if (i <= traced.size() && traced[i - 1].isTensor()) {
      input.traced =
          stored_type(dtype_of(traced[i - 1].toTensor()), traced[i - 1].toTensor().sizes().vec());
    }
    program.body.inputs.push_back(converter.variable(graph->inputs()[i]));
    call.arguments.push_back({"", {program.body.inputs.back()}});
  }
  call.blocks.push_back(converter.block(*graph->block()));
  program.body.outputs = {{call.results[0]}};
  program.body.nodes.push_back(std::move(call));
  std::vector<Placement> placements = converter.placements();
  return {std::move(program), std::move(placements)};
}

Script read_script(const Blob& file, const ImportOptions& options) try {
  const auto bytes =
      std::make_shared<caffe2::serialize::MemoryReadAdapter>(file.bytes.data(), file.bytes.size());
  PyTorchStreamReader reader(bytes);
  refuse_custom_state(reader);
  const LentSchemas schemas;
  const jit::Module module = jit::load(bytes, at::Device(at::kCPU), false);
  const std::vector<c10::IValue> traced = traced_inputs(reader);
  Script script = convert(module, traced, options);
  std::vector<std::string>& notes = script.program.notes;
  if (!traced.empty()) {
    notes.emplace_back(
        "a trace keeps the branches, the Python numbers and the training mode that it was made "
        "with");
  }
  const bool frozen = !module.hasattr("training");
  if (frozen && wants_module_gradients(options) && options.grad_inputs.empty() &&
      !options.is_loss && module.parameters().size() == 0) {
    refuse_to_train("torch.jit.freeze made the module's weights constants, so nothing can train",
                    "Save the module without freezing it, or run it with --inference");
  }
  if (!frozen && !options.inference && !module.is_training())
    notes.emplace_back("the module was saved in eval mode, and trains in it");
  return script;
} catch (const Error&) {
  throw;
} catch (const c10::Error& error) {
  fail("LibTorch cannot load it: ", error.what_without_backtrace());
} catch (const std::exception& error) {
  fail("LibTorch cannot load it: ", error.what());
}

}  // namespace

Graph import_script(const Blob& file, const ImportOptions& options) {
  const Script script = read_script(file, options);
  Graph graph = import_aten(script.program, options);
  refuse_shared_storage(graph, options, script.placements);
  return graph;
}

}  // namespace koila
