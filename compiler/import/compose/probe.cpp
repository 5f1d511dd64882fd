#include "compiler/import/compose/probe.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/ones_like.h>
#include <ATen/record_function.h>
#include <c10/util/Logging.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/execute/aten_gradient.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/purity.h"

namespace koila {
namespace {

using c10::IValue;
using c10::TypeKind;

constexpr std::int64_t kMaxProbeBytes = std::int64_t{4} << 30;

c10::TypePtr unless_optional(const c10::TypePtr& type) {
  return type->kind() == TypeKind::OptionalType ? type->containedType(0) : type;
}

/// The kind of a list's elements, or of a value that is no list.
TypeKind element_kind(const c10::TypePtr& type) {
  const TypeKind kind =
      (type->kind() == TypeKind::ListType ? type->containedType(0) : type)->kind();
  return kind == TypeKind::SymIntType ? TypeKind::IntType : kind;
}

bool is_callable(const c10::OperatorHandle& function) {
  const c10::FunctionSchema& schema = function.schema();
  const auto is_tensor = [](const c10::Argument& result) {
    return element_kind(result.type()) == TypeKind::TensorType;
  };
  return !schema.is_mutable() && !schema.returns().empty() &&
         std::ranges::all_of(schema.returns(), is_tensor) &&
         !function.hasTag(at::Tag::dynamic_output_shape) &&
         is_pure_aten_function(std::string_view(schema.name()).substr(6),
                               function.hasTag(at::Tag::nondeterministic_seeded));
}

/// By name, and then by overload.
const std::map<std::string, std::map<std::string, c10::OperatorHandle>>& functions() {
  static const auto all = [] {
    std::map<std::string, std::map<std::string, c10::OperatorHandle>> found;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      const auto function = c10::Dispatcher::singleton().findSchema(name);
      if (name.name.starts_with("aten::") && function && is_callable(*function))
        found[name.name].emplace(name.overload_name, *function);
    }
    return found;
  }();
  return all;
}

bool fits(const OpaqueValue& value, const c10::Argument& parameter) {
  const c10::TypePtr type = unless_optional(parameter.type());
  const TypeKind kind = element_kind(type);
  if (value.index() == 0) return type != parameter.type() || kind == TypeKind::DeviceObjType;
  const auto holds = [&]<class... Kinds>(const Kinds&...) {
    return (std::holds_alternative<Kinds>(value) || ...);
  };
  if (holds(Shape(), std::vector<double>(), std::vector<Expr>()) !=
      (type->kind() == TypeKind::ListType)) {
    return false;
  }
  if (holds(Expr(), std::vector<Expr>())) return kind == TypeKind::TensorType;
  if (holds(std::string())) return kind == TypeKind::StringType;
  const bool real = kind == TypeKind::FloatType || type->kind() == TypeKind::NumberType;
  if (holds(0.0, std::vector<double>())) return real;
  return real || kind == TypeKind::IntType || kind == TypeKind::BoolType;
}

std::optional<OpaqueValue> default_of(const c10::Argument& parameter) {
  if (!parameter.default_value()) return {};
  const IValue& preset = *parameter.default_value();
  if (preset.isBool()) return preset.toBool();
  if (preset.isInt()) return Size(preset.toInt());
  if (preset.isDouble()) return preset.toDouble();
  if (preset.isString()) return preset.toStringRef();
  if (preset.isIntList()) return as_sizes(preset.toIntVector());
  return preset.isNone() ? std::optional(OpaqueValue()) : std::nullopt;
}

std::optional<std::vector<OpaqueValue>> in_order(const c10::FunctionSchema& schema,
                                                 const std::vector<OpaqueArgument>& arguments) {
  std::vector<OpaqueValue> values;
  std::size_t taken = 0;
  for (const c10::Argument& parameter : schema.arguments()) {
    const auto given = std::ranges::find(arguments, parameter.name(), &OpaqueArgument::name);
    const auto value = given != arguments.end() ? given->value : default_of(parameter);
    if (!value || !fits(*value, parameter)) return {};
    taken += given != arguments.end() ? 1 : 0;
    values.push_back(*value);
  }
  return taken == arguments.size() ? std::optional(values) : std::nullopt;
}

/// Counts what this thread allocates, and stops a function before it fills too much.
class Meter final : public c10::MemoryReportingInfoBase {
 public:
  void reportMemoryUsage(void* /*block*/, std::int64_t bytes, std::size_t /*allocated*/,
                         std::size_t /*reserved*/, c10::Device /*device*/) override {
    held += bytes;
    peak = std::max(peak, held);
    if (bytes > 0 && held > kMaxProbeBytes)
      fail("it takes more than ", kMaxProbeBytes >> 30, " GiB to try");
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  std::int64_t held = 0;
  std::int64_t peak = 0;
};

/// What LibTorch says of made-up tensors is of no use to anyone. Its allocator also complains of
/// each block that it frees under a Meter and made elsewhere, as on a worker thread.
class Silence final : public c10::WarningHandler {
 public:
  Silence() = default;
  Silence(const Silence&) = delete;
  Silence& operator=(const Silence&) = delete;
  ~Silence() override { FLAGS_caffe2_log_level = level_; }
  void process(const c10::Warning& /*warning*/) override {}

 private:
  static constexpr int kErrors = 2;
  int level_ = std::exchange(FLAGS_caffe2_log_level, kErrors);
  c10::WarningUtils::WarningHandlerGuard warnings_{this};
};

/// Makes up arguments. Floats lie inside (0, 1), and square matrices are positive definite.
struct InputGenerator {
  const Bindings& sizes;
  std::vector<Shape>::const_iterator next_shape;
  std::int64_t integer;  // every element of an integer tensor
  TypeKind kind = TypeKind::AnyType;
  at::Generator generator = at::detail::createCPUGenerator(0);

  IValue operator()(std::monostate /*none*/) const { return {}; }
  IValue operator()(double value) const { return value; }
  IValue operator()(const std::string& value) const { return value; }
  IValue operator()(bool value) const {
    return kind == TypeKind::NumberType ? IValue(value) : (*this)(Size(value ? 1 : 0));
  }
  IValue operator()(const Size& size) const {
    const std::int64_t value = size.evaluate(sizes);
    if (kind == TypeKind::FloatType) return static_cast<double>(value);
    return kind == TypeKind::BoolType ? IValue(value != 0) : IValue(value);
  }
  IValue operator()(Expr x) {
    const at::Tensor tensor = at::empty(evaluate(*next_shape++, sizes), scalar_type_of(x.dtype()));
    if (!is_floating(x.dtype())) return tensor.fill_(integer);
    tensor.uniform_(0.1, 0.9, generator);
    if (x.rank() > 1 && tensor.size(-1) == tensor.size(-2))
      tensor.div_(2 * tensor.size(-1)).diagonal(0, -1, -2).fill_(0.9);
    return tensor;
  }
  template <class Element>
  IValue operator()(const std::vector<Element>& elements) {
    c10::impl::GenericList list(kind == TypeKind::TensorType  ? c10::TypePtr(c10::TensorType::get())
                                : kind == TypeKind::FloatType ? c10::TypePtr(c10::FloatType::get())
                                : kind == TypeKind::BoolType  ? c10::TypePtr(c10::BoolType::get())
                                                              : c10::TypePtr(c10::IntType::get()));
    for (const Element& element : elements) list.push_back((*this)(element));
    return list;
  }
};

/// Adds what call_gradient takes: a gradient for each floating result.
void push_gradients(std::vector<IValue>& stack, const std::vector<at::Tensor>& results,
                    const Ints& wanted) {
  std::vector<at::Tensor> gradients;
  Ints of_results;
  for (std::int64_t i = 0; i < std::ssize(results); ++i) {
    if (!results[i].is_floating_point()) continue;
    gradients.push_back(at::ones_like(results[i]));
    of_results.push_back(i);
  }
  torch::jit::push(stack, gradients, of_results, wanted, false);
}

Probe run(const OpaqueCall& call, InputGenerator generator, const Ints& wanted) {
  const std::size_t dot = call.function.find('.');
  const c10::OperatorHandle& function =
      functions()
          .at(call.function.substr(0, dot))
          .at(dot == std::string::npos ? "" : call.function.substr(dot + 1));
  const c10::InferenceMode ordinary(false);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  Silence silence;
  const at::DisableRecordFunctionGuard unprofiled;  // a profiler would take the Meter for its own
  const auto meter = std::make_shared<Meter>();
  const c10::DebugInfoGuard metering(c10::DebugInfoKind::PROFILER_STATE, meter);
  std::vector<IValue> arguments;
  for (const c10::Argument& parameter : function.schema().arguments()) {
    generator.kind = element_kind(unless_optional(parameter.type()));
    arguments.push_back(generator.kind == TypeKind::DeviceObjType
                            ? IValue(c10::Device(c10::kCPU))
                            : std::visit(generator, call.arguments[arguments.size()]));
  }
  const std::vector<at::Tensor> operands = tensors_in(arguments);

  std::int64_t before = meter->held;
  std::vector<IValue> stack = arguments;
  function.callBoxed(stack);
  const std::vector<at::Tensor> results = tensors_in(stack);
  Probe found;
  for (const at::Tensor& result : results) {
    if (!result.defined() || result.layout() != at::kStrided || !result.is_cpu())
      fail("one of its results is no dense tensor");
    found.results.push_back({dtype_of(result.scalar_type()), as_sizes(result.sizes().vec())});
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (result.is_alias_of(operands[i])) found.aliased.push_back(i);
    }
  }
  if (!wanted.empty()) {
    push_gradients(stack = arguments, results, wanted);
    before = meter->peak = meter->held;
    found.reached = call_gradient(function, stack);
  }
  found.peak_bytes = meter->peak - before;
  return found;
}

}  // namespace

bool can_be_opaque(const std::string& name) {
  const auto found = functions().find(name);
  return found != functions().end() && std::ranges::none_of(found->second, [](const auto& each) {
           return each.second.hasTag(at::Tag::nondeterministic_seeded);
         });
}

std::optional<OpaqueCall> resolve_call(const std::string& name,
                                       const std::vector<OpaqueArgument>& arguments) {
  if (!functions().contains(name)) return {};
  for (const auto& [overload, function] : functions().at(name)) {
    const auto values = in_order(function.schema(), arguments);
    if (!values) continue;
    const std::vector<c10::Argument>& returns = function.schema().returns();
    return OpaqueCall{overload.empty() ? name : name + "." + overload, *values,
                      function.hasTag(at::Tag::pointwise),
                      returns.size() > 1 || returns[0].type()->kind() == TypeKind::ListType};
  }
  return {};
}

std::vector<Expr> operands_of(const OpaqueCall& call) {
  std::vector<Expr> operands;
  for (const OpaqueValue& value : call.arguments) {
    if (const auto* x = std::get_if<Expr>(&value)) operands.push_back(*x);
    if (const auto* list = std::get_if<std::vector<Expr>>(&value))
      operands.insert(operands.end(), list->begin(), list->end());
  }
  return operands;
}

Probe probe(const OpaqueCall& call, const Bindings& sizes, const Ints& wanted) {
  std::string problem;
  for (const std::int64_t integer : {1, 0}) {  // a length or a divisor, and else an index
    try {
      return run(call, {sizes, call.shapes.begin(), integer}, wanted);
    } catch (const c10::Error& error) {
      problem = error.what_without_backtrace();
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }
  fail("it has no definition, and LibTorch's cannot be used: ", problem);
}

}  // namespace koila
