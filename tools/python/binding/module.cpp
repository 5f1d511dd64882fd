// The module koila._core, whose types are in _core.pyi.

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <chrono>
#include <utility>

#include "koila/error.h"
#include "tools/driver/recording/recorded_plan.h"
#include "tools/driver/recording/spilled_tensors.h"

namespace py = pybind11;

namespace koila {
namespace {

using WithoutGil = py::call_guard<py::gil_scoped_release>;
using Positions = std::vector<std::size_t>;
using Integers = std::vector<std::int64_t>;

constexpr std::chrono::milliseconds kPollInterval{10};

/// Autograd forbids this for a tensor that it has detached, since the original would not follow.
template <class Change>
void change_metadata(const at::Tensor& tensor, const Change& change) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const bool allowed = impl.allow_tensor_metadata_change();
  impl.set_allow_tensor_metadata_change(true);
  change(impl);
  impl.set_allow_tensor_metadata_change(allowed);
}

/// A deferred tensor gets its memory, and keeps its place in autograd's graph.
void attach(const at::Tensor& deferred, const at::Tensor& memory, bool plain) {
  change_metadata(deferred, [&](c10::TensorImpl& impl) {
    impl.set_storage_keep_dtype(memory.storage());
    impl.set_sizes_and_strides(memory.sizes(), memory.strides(), memory.storage_offset());
    impl.set_python_dispatch(!plain);
    impl._set_conj(plain && memory.is_conj());
    impl._set_neg(plain && memory.is_neg());
  });
}

void restride(const at::Tensor& deferred, const Integers& shape, const Integers& strides,
              std::int64_t offset) {
  change_metadata(deferred, [&](c10::TensorImpl& impl) {
    impl.set_sizes_and_strides(c10::IntArrayRef(shape), c10::IntArrayRef(strides), offset);
  });
}

/// True for memory that came from `from_numpy` and its kin, whose owner may write it. A file that
/// PyTorch has mapped has another deleter.
bool is_borrowed(const at::Tensor& tensor) {
  static const c10::DeleterFnPtr kDeleter = c10::InefficientStdFunctionContext::makeDataPtr(
                                                nullptr, [](void*) {}, at::kCPU)
                                                .get_deleter();
  return tensor.storage().data_ptr().get_deleter() == kDeleter;
}

std::pair<std::vector<at::Tensor>, std::int64_t> run_plan(const RecordedPlan& plan,
                                                          const std::vector<at::Tensor>& inputs,
                                                          std::int64_t held_bytes,
                                                          const std::vector<std::size_t>& prepaid,
                                                          const RecordedPlan::Visit& visit) {
  auto next = std::chrono::steady_clock::now() + kPollInterval;
  RecordedPlan::Results results = plan.run(
      inputs, held_bytes, prepaid,
      [&next] {
        if (std::chrono::steady_clock::now() < next) return;
        const py::gil_scoped_acquire gil;
        if (PyErr_CheckSignals() != 0) throw py::error_already_set();
        next = std::chrono::steady_clock::now() + kPollInterval;
      },
      visit);
  return {std::move(results.outputs), results.chunks};
}

void collect_dense(py::handle value, std::vector<at::Tensor>& tensors) {
  if (THPVariable_Check(value.ptr())) {
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    if (tensor.has_storage()) tensors.push_back(tensor);
  } else if (py::isinstance<py::list>(value) || py::isinstance<py::tuple>(value)) {
    for (const py::handle item : value) collect_dense(item, tensors);
  }
}

/// None if it does not fit.
py::object run_counted(const StepMemory& memory, const py::function& work,
                       std::int64_t held_bytes) {
  py::object results;
  const auto call = [&] {
    std::vector<at::Tensor> tensors;
    try {
      collect_dense(results = work(), tensors);
    } catch (const py::error_already_set& error) {
      // On its way through Python, the refusal has become an error of PyTorch's.
      const std::string_view text = error.what();
      if (text.find("out of memory") != std::string_view::npos) throw OutOfMemory();
      throw;
    }
    return tensors;
  };
  return memory.run(call, held_bytes) ? results : py::none();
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

void define_module(py::module_& module) {
  py::register_local_exception_translator(translate);
  module.def("budget_problem", budget_problem);
  module.def("checksum", checksum_of_tensor, WithoutGil());
  module.def("is_borrowed", is_borrowed);
  module.def("attach", attach);
  module.def("restride", restride);
  module.def("file_tensor", file_tensor);
  module.def("blank_tensor", blank_tensor);
  module.def("is_mapped", is_mapped);
  module.def("evict", evict);
  module.def("narrowed", narrowed_gradient, WithoutGil());
  py::class_<FileScope>(module, "FileAllocations")
      .def(py::init<const std::string&, const Integers&>());

  py::class_<StepMemory>(module, "Memory")
      .def(py::init<std::string_view, std::string_view, std::int64_t>())
      .def("bytes", [](const StepMemory& self) { return self.resolved().bytes; })
      .def("peak_bytes", [](const StepMemory& self) { return self.budget().peak_bytes(); })
      .def("trim", [](const StepMemory& self) { self.budget().trim(); })
      .def("run", run_counted);
  py::class_<RecordedPlan>(module, "Runner")
      .def(py::init<StepMemory, std::string_view>(), WithoutGil())
      .def(py::init<StepMemory, std::string_view, const std::string&, std::int64_t, std::int64_t,
                    const std::string&, const Positions&, const Positions&, const std::string&>(),
           WithoutGil())
      .def("save", [](const RecordedPlan& self) { return py::bytes(self.save()); })
      .def("sizes", &RecordedPlan::sizes)
      .def("run", run_plan, WithoutGil())
      .def("summary", &RecordedPlan::summary, WithoutGil())
      .def("report", &RecordedPlan::report, WithoutGil())
      .def("page", &RecordedPlan::page, WithoutGil());
}

}  // namespace
}  // namespace koila

PYBIND11_MODULE(_core, module) { koila::define_module(module); }
