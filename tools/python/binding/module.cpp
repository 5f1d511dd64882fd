// The compiled module, which koila/_core.py loads and gives types.

#include <chrono>
#include <utility>

#include "koila/error.h"
#include "tools/driver/recording/recorded_plan.h"
#include "tools/driver/recording/spilled_tensors.h"
#include "tools/python/binding/limited_api.h"

namespace koila::python {
namespace {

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

std::pair<std::vector<at::Tensor>, std::int64_t> run_plan(const RecordedPlan* plan,
                                                          const std::vector<at::Tensor>& inputs,
                                                          std::int64_t held_bytes,
                                                          const Positions& prepaid,
                                                          PyObject* visitor) {
  auto next = std::chrono::steady_clock::now() + kPollInterval;
  const auto poll = [&next] {
    if (std::chrono::steady_clock::now() < next) return;
    const WithGil gil;
    if (PyErr_CheckSignals() != 0) throw PythonError();
    next = std::chrono::steady_clock::now() + kPollInterval;
  };
  RecordedPlan::Visit visit;
  if (visitor != Py_None) {
    visit = [visitor](const Positions& needed, const std::map<std::size_t, at::Tensor>& finished) {
      const WithGil gil;
      call(visitor, needed, finished);
    };
  }
  RecordedPlan::Results results = plan->run(inputs, held_bytes, prepaid, poll, visit);
  return {std::move(results.outputs), results.chunks};
}

void collect_dense(PyObject* value, std::vector<at::Tensor>& tensors) {
  if (is_tensor(value)) {
    load(value, tensors.emplace_back());
    if (!tensors.back().has_storage()) tensors.pop_back();
  } else if (PyList_Check(value) || PyTuple_Check(value)) {
    std::vector<PyObject*> items;
    load(value, items);
    for (PyObject* item : items) collect_dense(item, tensors);
  }
}

/// None if it does not fit.
Object run_counted(const StepMemory* memory, PyObject* work, std::int64_t held_bytes) {
  Object results = none();
  const auto counted = [&] {
    std::vector<at::Tensor> tensors;
    try {
      results = call(work);
      collect_dense(results.get(), tensors);
    } catch (const PythonError& error) {
      // On its way through Python, the refusal has become an error of PyTorch's.
      const std::string_view text = error.what();
      if (text.find("out of memory") != std::string_view::npos) throw OutOfMemory();
      throw;
    }
    return tensors;
  };
  return memory->run(counted, held_bytes) ? std::move(results) : none();
}

template <class... Arguments>
void raise_error(const char* kind, const Arguments&... arguments) try {
  const Object errors = own(PyImport_ImportModule("koila._errors"));
  const Object type = own(PyObject_GetAttrString(errors.get(), kind));
  PyErr_SetObject(type.get(), call(type.get(), arguments...).get());
} catch (const PythonError& error) {
  error.restore();
}

void translate() {
  try {
    throw;
  } catch (const PythonError& error) {
    error.restore();
  } catch (const BudgetError& error) {
    raise_error("BudgetError", std::string(error.what()), error.required_bytes());
  } catch (const Error& error) {
    raise_error("Error", std::string(error.what()));
  } catch (const std::bad_alloc& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (...) {
    translate_as_torch();
  }
}

void define_tensors(Module& module) {
  module.define("checksum", checksum_of_tensor, Gil::released);
  module.define("is_borrowed", is_borrowed);
  module.define("attach", attach);
  module.define("restride", restride);
  module.define("file_tensor", file_tensor);
  module.define("blank_tensor", blank_tensor);
  module.define("is_mapped", is_mapped);
  module.define("evict", evict);
  const auto narrowed = [](const at::Tensor& sums, std::int64_t type) {
    return narrowed_gradient(sums, static_cast<at::ScalarType>(type));
  };
  module.define("narrowed", narrowed, Gil::released);
  module.define("file_allocations", [](const std::string& folder, const Integers& reserved) {
    return std::make_unique<FileScope>(folder, reserved);
  });
}

void define_memory(Module& module) {
  using Self = const StepMemory*;
  module.define("budget_problem", budget_problem);
  module.define("memory", [](const std::string& size, const std::string& device,
                             std::int64_t resident_bytes) {
    return std::make_unique<StepMemory>(size, device, resident_bytes);
  });
  module.define("memory_bytes", [](Self self) { return self->resolved().bytes; });
  module.define("memory_peak_bytes", [](Self self) { return self->budget().peak_bytes(); });
  module.define("memory_trim", [](Self self) { self->budget().trim(); });
  module.define("memory_run", run_counted);
}

void define_plans(Module& module) {
  using Self = const RecordedPlan*;
  const auto define = [&](const char* name, auto function) {
    module.define(name, function, Gil::released);
  };
  define("load_plan", [](const StepMemory* memory, const std::string& saved) {
    return std::make_unique<RecordedPlan>(*memory, saved);
  });
  define("compile_plan",
         [](const StepMemory* memory, const std::string& recording, const std::string& model,
            std::int64_t held_bytes, std::int64_t prepaid_bytes, const std::string& spill,
            const Positions& inputs, const Positions& outputs, const std::string& dry_device) {
           return std::make_unique<RecordedPlan>(*memory, recording, model, held_bytes,
                                                 prepaid_bytes, spill, inputs, outputs, dry_device);
         });
  define("run_plan", run_plan);
  define("save_plan", [](Self self) { return Bytes{self->save()}; });
  define("plan_summary", [](Self self) { return self->summary(); });
  define("plan_report", [](Self self) { return self->report(); });
  define("plan_page", [](Self self) { return self->page(); });
  module.define("plan_sizes",
                [](Self self, const std::vector<Integers>& shapes) { return self->sizes(shapes); });
}

}  // namespace
}  // namespace koila::python

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): Python's name for it
PyMODINIT_FUNC PyInit__native() {
  namespace python = koila::python;
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "_native", nullptr, -1};
  try {
    python::Module module(definition, python::translate);
    python::define_tensors(module);
    python::define_memory(module);
    python::define_plans(module);
    return module.release();
  } catch (...) {
    python::translate();
    return nullptr;
  }
}
