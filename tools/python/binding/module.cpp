// The module koila._core, whose types are in _core.pyi.
//
// Whatever waits for the budget lets go of the GIL first: the thread whose turn it is may need it,
// to free a tensor.

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "runtime/api/autograd.h"
#include "runtime/api/engine.h"
#include "runtime/api/shared_weights.h"
#include "runtime/api/trim_outputs.h"
#include "runtime/execute/binding.h"
#include "runtime/kernels/tensor_types.h"
#include "tools/driver/capture/capture.h"
#include "tools/driver/compile/summary.h"
#include "tools/driver/report/report.h"
#include "tools/driver/report/views.h"

namespace py = pybind11;

namespace koila {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

Type type_of(const at::Tensor& tensor) {
  return {dtype_of(tensor.scalar_type()), {tensor.sizes().begin(), tensor.sizes().end()}};
}

using Lent = std::tuple<std::string, at::Tensor, bool, std::vector<std::int64_t>>;

Capture make_capture(std::string model, std::string_view archive,
                     const std::map<std::string, Lent>& lent,
                     const std::vector<std::pair<std::string, at::Tensor>>& inputs) {
  const auto bytes = std::as_bytes(std::span(archive));
  Capture capture{std::move(model), make_blob({bytes.begin(), bytes.end()})};
  for (const auto& [key, weight] : lent) {
    const auto& [name, tensor, trains, order] = weight;
    capture.weights[key] = {name, type_of(tensor), trains, order};
  }
  for (const auto& [name, tensor] : inputs) capture.inputs.push_back({name, type_of(tensor)});
  return capture;
}

/// A plan that is ready to run. Its program is large, so only the runner holds that.
struct Loaded {
  Compilation rest;
  BorrowingRunner borrowing;

  [[nodiscard]] const Program& program() const { return borrowing.runner.engine().plan().main; }
  [[nodiscard]] Compilation whole() const {
    Compilation compiled = rest;
    compiled.plan.main = program();
    return compiled;
  }
};

Loaded load(SharedWeights& shared, const Capture& capture, const CompileOptions& options,
            const NamedTensors& tensors) {
  Compilation compiled = compile_capture(capture, options, shared.resolved());
  const std::vector<Weight> weights = std::exchange(compiled.weights, {});
  const auto source = [&](const Buffer& buffer, const at::Tensor& into) {
    const auto weight = std::ranges::find(weights, buffer.name, &Weight::name);
    if (weight == weights.end() || weight->data.bytes.size() != into.nbytes()) {
      fail("the weight '", buffer.name, "' was not lent");
    }
    std::ranges::copy(weight->data.bytes, static_cast<std::byte*>(into.data_ptr()));
  };
  BorrowingRunner borrowing = shared.make_runner(compiled.plan, tensors, source);
  compiled.plan.main = {};
  return {std::move(compiled), std::move(borrowing)};
}

bool accepts(const Loaded& loaded, const NamedShapes& shapes) try {
  bind_inputs(loaded.program(), shapes);
  return true;
} catch (const Error&) {
  return false;
}

bool is_random(const Loaded& loaded) {
  return std::ranges::any_of(loaded.program().buffers, [](const Buffer& buffer) {
    return buffer.role == Role::seed && !is_floating(buffer.dtype);
  });
}

std::string summary_of(const Loaded& loaded) {
  std::ostringstream text;
  print_summary(text, loaded.whole(), {});
  return text.str();
}

std::string report(const Loaded& loaded) {
  const Plan plan = loaded.whole().plan;
  return report_of(plan, plan.budget_bytes).dump();
}

std::string page_of(const Loaded& loaded) {
  const Plan plan = loaded.whole().plan;
  return html_view(report_of(plan, plan.budget_bytes), curves_of(plan, plan.budget_bytes));
}

void translate(std::exception_ptr thrown) {
  const auto raise = [](const char* kind, const auto&... arguments) {
    const py::object type = py::module_::import("koila._errors").attr(kind);
    PyErr_SetObject(type.ptr(), type(arguments...).ptr());
  };
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const BudgetError& error) {
    raise("BudgetError", error.what(), error.required_bytes());
  } catch (const Error& error) {
    raise("Error", error.what());
  }
}

/// Autograd would turn any C++ exception into a plain RuntimeError.
void rethrow_in_python(std::exception_ptr thrown) {
  const py::gil_scoped_acquire gil;
  translate(std::move(thrown));
  throw py::error_already_set();
}

std::tuple<at::Tensor, NamedTensors, std::int64_t> forward(Loaded& loaded,
                                                           const NamedTensors& inputs,
                                                           std::uint64_t seed) {
  Runner& runner = loaded.borrowing.runner;
  runner.set_random_state({.seed = seed});
  const std::shared_ptr<Engine> engine = runner.engine().shared_from_this();
  StepResult result = trim_outputs(forward_in_autograd(engine, inputs, rethrow_in_python));
  return {std::move(result.loss), std::move(result.outputs), result.chunks};
}

void define(py::module_& module) {
  py::register_local_exception_translator(translate);
  module.def("budget_problem", budget_problem);
  module.def("trim_heap", [] { make_host_pool()->trim(); });

  py::class_<Capture>(module, "Capture").def(py::init(&make_capture));
  py::class_<CompileOptions>(module, "Options")
      .def(py::init())
      .def_readwrite("device", &CompileOptions::device)
      .def_readwrite("optimizer", &CompileOptions::optimizer)
      .def_readwrite("batch_axes", &CompileOptions::batch_axes)
      .def_readwrite("loss_outputs", &CompileOptions::loss_outputs)
      .def_readwrite("outputs", &CompileOptions::outputs)
      .def_readwrite("grad_inputs", &CompileOptions::grad_inputs);
  py::class_<Loaded>(module, "Runner")
      .def("accepts", accepts)
      .def("is_random", is_random)
      .def("summary", summary_of, WithoutGil())
      .def("report", report)
      .def("forward", forward, WithoutGil())
      .def("page", page_of, WithoutGil());
  py::class_<SharedWeights>(module, "Lender")
      .def(py::init<std::string_view, std::string_view, std::int64_t>())
      .def("bytes", [](const SharedWeights& self) { return self.resolved().bytes; })
      .def("held_bytes", [](const SharedWeights& self) { return self.budget().held_bytes(); })
      .def("peak_bytes", [](const SharedWeights& self) { return self.budget().peak_bytes(); })
      .def("trim", [](const SharedWeights& self) { self.budget().trim(); })
      .def("load", load, WithoutGil());
}

}  // namespace
}  // namespace koila

PYBIND11_MODULE(_core, module) { koila::define(module); }
