#include "runtime/execute/bound_call.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <new>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/execute/aten_gradient.h"
#include "runtime/execute/frame.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/purity.h"
#include "runtime/plan/role.h"
#include "runtime/support/fail.h"
#include "runtime/support/index_error.h"

namespace koila {

/// A schema's type, less any `?` around it.
struct ParameterType {
  c10::TypeKind kind = c10::TypeKind::AnyType;  // of the elements, for a list
  bool list = false;
  bool optional = false;
};

namespace {

using c10::IValue;
using c10::TypeKind;

ParameterType type_of(const c10::Argument& parameter) {
  ParameterType form;
  c10::TypePtr type = parameter.type();
  if (type->kind() == TypeKind::OptionalType) {
    form.optional = true;
    type = type->containedType(0);
  }
  if (type->kind() == TypeKind::ListType) {
    form.list = true;
    type = type->containedType(0);
  }
  form.kind = type->kind() == TypeKind::SymIntType ? TypeKind::IntType : type->kind();
  return form;
}

bool takes_numbers(TypeKind kind) {
  return kind == TypeKind::IntType || kind == TypeKind::FloatType || kind == TypeKind::BoolType ||
         kind == TypeKind::NumberType;
}

bool takes_reals(TypeKind kind) {
  return kind == TypeKind::FloatType || kind == TypeKind::NumberType;
}

/// Whether an argument of the plan can be given to a parameter.
struct Fits {
  ParameterType form;

  bool operator()(std::monostate /*none*/) const { return form.optional; }
  bool operator()(bool /*value*/) const { return !form.list && takes_numbers(form.kind); }
  bool operator()(const Size& /*value*/) const { return !form.list && takes_numbers(form.kind); }
  bool operator()(double /*value*/) const { return !form.list && takes_reals(form.kind); }
  bool operator()(const std::string& /*value*/) const { return is(TypeKind::StringType); }
  bool operator()(DType /*value*/) const { return is(TypeKind::IntType); }
  bool operator()(const View& /*value*/) const { return is(TypeKind::TensorType); }
  bool operator()(const Shape& /*value*/) const { return form.list && takes_numbers(form.kind); }
  bool operator()(const std::vector<Scalar>& /*value*/) const {
    return form.list && takes_reals(form.kind);
  }
  bool operator()(const std::vector<View>& /*value*/) const {
    return form.list && (form.kind == TypeKind::TensorType || form.kind == TypeKind::OptionalType);
  }
  [[nodiscard]] bool is(TypeKind kind) const { return !form.list && form.kind == kind; }
};

/// Whether an argument is the same in every run.
struct IsConstant {
  bool operator()(const auto& /*plain*/) const { return true; }
  bool operator()(const View& /*view*/) const { return false; }
  bool operator()(const Size& size) const { return size.constant().has_value(); }
  bool operator()(const Scalar& scalar) const { return std::visit(*this, scalar); }
  template <class Element>
  bool operator()(const std::vector<Element>& list) const {
    return std::ranges::all_of(list, *this);
  }
};

/// An argument that fits, as the dispatcher takes it. A constant one needs no frame.
struct Box {
  ParameterType form;
  const Bindings* bindings = nullptr;
  const Frame* frame = nullptr;

  IValue operator()(std::monostate /*none*/) const { return {}; }
  IValue operator()(bool value) const {
    return form.kind == TypeKind::NumberType ? IValue(value) : (*this)(Size(value ? 1 : 0));
  }
  IValue operator()(const Size& size) const {
    const std::int64_t value = size.evaluate(*bindings);
    if (form.kind == TypeKind::FloatType) {
      return static_cast<double>(value);
    }
    return form.kind == TypeKind::BoolType ? IValue(value != 0) : IValue(value);
  }
  IValue operator()(double value) const { return value; }
  IValue operator()(const std::string& value) const { return value; }
  IValue operator()(DType value) const { return scalar_type_of(value); }
  IValue operator()(const View& view) const { return frame->tensor(view); }
  IValue operator()(const Scalar& scalar) const { return std::visit(*this, scalar); }

  template <class Element>
  IValue operator()(const std::vector<Element>& elements) const {
    c10::impl::GenericList list(element_type());
    list.reserve(elements.size());
    for (const Element& element : elements) {
      list.push_back((*this)(element));
    }
    return list;
  }

  [[nodiscard]] c10::TypePtr element_type() const {
    switch (form.kind) {
      case TypeKind::IntType:
        return c10::IntType::get();
      case TypeKind::FloatType:
        return c10::FloatType::get();
      case TypeKind::BoolType:
        return c10::BoolType::get();
      case TypeKind::NumberType:
        return c10::NumberType::get();
      case TypeKind::TensorType:
        return c10::TensorType::get();
      default:
        return c10::OptionalType::ofTensor();
    }
  }
};

bool returns_only_tensors(const c10::FunctionSchema& schema) {
  return !schema.returns().empty() &&
         std::ranges::all_of(schema.returns(), [](const c10::Argument& result) {
           return type_of(result).kind == TypeKind::TensorType;
         });
}

c10::OperatorHandle find_operator(std::string op) {
  const bool differentiates = op.starts_with(kGradientOf);
  if (differentiates) op.erase(0, kGradientOf.size());
  const std::size_t dot = op.find('.');
  const std::string name = op.substr(0, dot);
  const std::optional<c10::OperatorHandle> handle = c10::Dispatcher::singleton().findSchema(
      {name, dot == std::string::npos ? "" : op.substr(dot + 1)});
  if (!handle) {
    fail("neither Koila nor this LibTorch has that operator");
  }
  constexpr std::string_view kAten = "aten::";
  const bool pure = name.starts_with(kAten) && !handle->schema().is_mutable() &&
                    returns_only_tensors(handle->schema()) &&
                    is_pure_aten_function(std::string_view(name).substr(kAten.size()),
                                          handle->hasTag(at::Tag::nondeterministic_seeded));
  if (!pure && (differentiates || !name.starts_with("koila::"))) {
    fail("a plan may call only koila:: kernels and pure ATen functions of tensors");
  }
  return *handle;
}

void check_writable(const Program& program, const Schedule& schedule,
                    const std::vector<View>& views) {
  for (const View& view : views) {
    const Buffer& buffer = buffer_of(program, schedule, view.buffer);
    if (is_given(buffer.role) || buffer.role == Role::output_gradient) {
      fail("it writes to '", buffer.name, "', which a step may only read");
    }
  }
}

std::vector<View> views_in(const Argument& argument) {
  if (const auto* view = std::get_if<View>(&argument)) {
    return {*view};
  }
  const auto* views = std::get_if<std::vector<View>>(&argument);
  return views == nullptr ? std::vector<View>() : *views;
}

void adopt_results(const Call& call, const std::vector<IValue>& returned, Frame& frame) {
  auto view = call.results.begin();
  const auto adopt = [&](const IValue& value) {
    if (view != call.results.end()) {
      frame.adopt(*view++, value.toTensor());
    }
  };
  for (const IValue& value : returned) {
    if (value.isList()) {
      std::ranges::for_each(value.toListRef(), adopt);
    } else {
      adopt(value);
    }
  }
  if (view != call.results.end()) {
    fail("it returned fewer than the plan's ", call.results.size(), " tensors");
  }
}

/// Call this from a handler of `error`.
[[noreturn]] void rethrow_for(const Call& call, const std::exception& error) {
  if (is_out_of_memory(error)) {
    throw;
  }
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string message =
      concat(call.source, call.source.empty() ? "" : " ", "(", call.op,
             "): ", from_torch == nullptr ? error.what() : from_torch->what_without_backtrace());
  if (const auto* bad = dynamic_cast<const IndexError*>(&error))
    throw IndexError(message, bad->index());
  fail(message);
}

}  // namespace

struct BoundCall::Resolved {
  const Call* call;
  c10::OperatorHandle handle;
  std::vector<IValue> stack;  // None in the place of each argument that varies
  std::vector<std::pair<std::size_t, ParameterType>> varying;

  void add(const c10::Argument& parameter, c10::Device device) {
    const std::size_t i = stack.size();
    const ParameterType form = type_of(parameter);
    if (form.kind == TypeKind::DeviceObjType && !form.list) {
      stack.emplace_back(device);
    } else if (i >= call->arguments.size()) {
      const std::optional<IValue>& preset = parameter.default_value();
      if (!preset) {
        fail("its argument '", parameter.name(), "' is missing");
      }
      stack.push_back(*preset);
    } else if (!std::visit(Fits{form}, call->arguments[i])) {
      fail("its argument '", parameter.name(), "' is not of type ", parameter.type()->str());
    } else if (std::visit(IsConstant{}, call->arguments[i])) {
      const Bindings none;
      stack.push_back(std::visit(Box{form, &none}, call->arguments[i]));
    } else {
      stack.emplace_back();
      varying.emplace_back(i, form);
    }
  }

  /// Those that are given this view. A gradient's call has more arguments than the schema, and only
  /// reads those.
  [[nodiscard]] std::vector<const c10::Argument*> parameters_of(const View& view) const {
    const std::vector<c10::Argument>& all = handle.schema().arguments();
    std::vector<const c10::Argument*> found;
    for (std::size_t i = 0; i < std::min(call->arguments.size(), all.size()); ++i) {
      if (std::ranges::count(views_in(call->arguments[i]), view) > 0) found.push_back(&all[i]);
    }
    return found;
  }
};

BoundCall::BoundCall(const Program& program, const Schedule& schedule, const Call& call,
                     c10::Device device) {
  try {
    Resolved resolved{&call, find_operator(call.op), {}, {}};
    std::vector<c10::Argument> parameters = resolved.handle.schema().arguments();
    if (call.op.starts_with(kGradientOf)) add_gradient_parameters(parameters);
    if (call.arguments.size() > parameters.size()) {
      fail("it takes ", parameters.size(), " arguments, not ", call.arguments.size());
    }
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      resolved.add(parameters[i], device);
      const c10::AliasInfo* alias = parameters[i].alias_info();
      if (alias != nullptr && alias->isWrite() && i < call.arguments.size()) {
        check_writable(program, schedule, views_in(call.arguments[i]));
      }
    }
    check_writable(program, schedule, call.results);
    resolved_ = std::make_shared<const Resolved>(std::move(resolved));
  } catch (const std::exception& error) {
    rethrow_for(call, error);
  }
}

void BoundCall::run(Frame& frame) const {
  const Call& call = *resolved_->call;
  try {
    std::vector<IValue> stack = resolved_->stack;
    for (const auto& [i, form] : resolved_->varying) {
      stack[i] = std::visit(Box{form, &frame.bindings(), &frame}, call.arguments[i]);
    }
    if (call.op.starts_with(kGradientOf)) {
      call_gradient(resolved_->handle, stack);
    } else {
      resolved_->handle.callBoxed(stack);
    }
    adopt_results(call, stack, frame);
  } catch (const std::exception& error) {
    rethrow_for(call, error);
  }
}

bool BoundCall::writes(const View& view) const {
  return std::ranges::any_of(resolved_->parameters_of(view), [](const c10::Argument* parameter) {
    return parameter->alias_info() != nullptr && parameter->alias_info()->isWrite();
  });
}

bool is_out_of_memory(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
      dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr) {
    return true;
  }
  // These errors have no type of their own.
  constexpr std::array<std::string_view, 7> kSigns{
      "DefaultCPUAllocator",       // on a worker thread
      "error: out of memory",      // from CUDA's runtime or driver, as when a kernel is loaded
      "_ALLOC_FAILED",             // the status of cuBLAS, cuFFT, cuSOLVER and cuDNN 8
      "_ALLOCATION_FAILED",        // that of cuDNN 9
      "`cublasCreate(",            // whose status on a full GPU is NOT_INITIALIZED
      "unable to find an engine",  // once no convolution's workspace has fitted
      "Unable to find a valid cuDNN algorithm"};
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr && std::ranges::any_of(kSigns, [&](std::string_view sign) {
           return from_torch->msg().find(sign) != std::string::npos;
         });
}

}  // namespace koila
