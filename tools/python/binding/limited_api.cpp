#include "tools/python/binding/limited_api.h"

// From libtorch_python, whose headers need the whole C API. A change in either function's
// parameters changes its symbol, so the module would not load.
// NOLINTBEGIN(readability-identifier-naming)
extern PyObject* THPVariableClass;
PyObject* THPVariable_Wrap(const at::TensorBase& tensor);
// NOLINTEND(readability-identifier-naming)
namespace torch {
void translate_exception_to_python(const std::exception_ptr& thrown);
}  // namespace torch

namespace koila::python {
namespace {

/// How PyTorch's THPVariable begins. Module's constructor checks that.
struct TensorObject {
  PyObject head;
  at::Tensor tensor;
};

struct Bound {
  PyMethodDef method;
  Py_ssize_t count;
  std::function<Object(PyObject* const*)> body;
  Translator translate;
};

PyObject* call_bound(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  const auto& bound = *static_cast<Bound*>(PyCapsule_GetPointer(self, typeid(Bound).name()));
  if (count != bound.count)
    return PyErr_Format(PyExc_TypeError, "%s takes %zd arguments", bound.method.ml_name,
                        bound.count);
  try {
    return bound.body(arguments).release();
  } catch (...) {
    bound.translate();
    return nullptr;
  }
}

}  // namespace

Object own(PyObject* result) {
  if (result == nullptr) throw PythonError();
  return {result, Py_DecRef};
}

PythonError::PythonError() {
  PyObject* type = nullptr;
  PyObject* error = nullptr;
  PyObject* trace = nullptr;
  PyErr_Fetch(&type, &error, &trace);
  PyErr_NormalizeException(&type, &error, &trace);
  if (trace != nullptr) PyException_SetTraceback(error, trace);
  Py_DecRef(type);
  Py_DecRef(trace);
  error_.reset(error, [](PyObject* held) {
    const WithGil gil;
    Py_DecRef(held);
  });
  const Object words(PyObject_Str(error), Py_DecRef);
  const char* text = words ? PyUnicode_AsUTF8AndSize(words.get(), nullptr) : nullptr;
  text_ = std::make_shared<const std::string>(text == nullptr ? "" : text);
  PyErr_Clear();
}

void PythonError::restore() const {
  PyErr_Restore(PyObject_Type(error_.get()), Py_NewRef(error_.get()),
                PyException_GetTraceback(error_.get()));
}

WithoutGil without_gil() { return {PyEval_SaveThread(), PyEval_RestoreThread}; }

bool is_tensor(PyObject* value) {
  return PyType_IsSubtype(Py_TYPE(value), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
}

void load(PyObject* value, std::int64_t& into) {
  into = PyLong_AsLongLong(value);
  if (into == -1 && PyErr_Occurred() != nullptr) throw PythonError();
}

void load(PyObject* value, std::size_t& into) {
  into = PyLong_AsSize_t(value);
  if (PyErr_Occurred() != nullptr) throw PythonError();
}

void load(PyObject* value, bool& into) {
  const int truth = PyObject_IsTrue(value);
  if (truth < 0) throw PythonError();
  into = truth != 0;
}

// A path that is not UTF-8 keeps its bytes, both ways.
void load(PyObject* value, std::string& into) {
  const Object bytes =
      own(PyBytes_Check(value) ? Py_NewRef(value)
                               : PyUnicode_AsEncodedString(value, "utf-8", "surrogateescape"));
  into.assign(PyBytes_AsString(bytes.get()), PyBytes_Size(bytes.get()));
}

void load(PyObject* value, at::Tensor& into) {
  if (!is_tensor(value)) throw std::invalid_argument("a tensor was expected");
  into = reinterpret_cast<const TensorObject*>(value)->tensor;
}

Object none() { return own(Py_NewRef(Py_None)); }
Object cast(std::int64_t value) { return own(PyLong_FromLongLong(value)); }
Object cast(std::size_t value) { return own(PyLong_FromSize_t(value)); }
Object cast(bool value) { return own(PyBool_FromLong(value ? 1 : 0)); }
Object cast(const std::string& value) {
  return own(PyUnicode_DecodeUTF8(value.data(), std::ssize(value), "surrogateescape"));
}
Object cast(const Bytes& value) {
  return own(PyBytes_FromStringAndSize(value.data.data(), std::ssize(value.data)));
}
Object cast(const at::Tensor& value) { return own(THPVariable_Wrap(value)); }

void translate_as_torch() { torch::translate_exception_to_python(std::current_exception()); }

Module::Module(PyModuleDef& definition, Translator translate)
    : module_(own(PyModule_Create(&definition))), translate_(translate) {
  const at::Tensor sample = at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>(), at::kCPU);
  if (!reinterpret_cast<const TensorObject*>(cast(sample).get())->tensor.is_same(sample)) {
    PyErr_SetString(PyExc_ImportError, "Koila does not know how this torch lays out its tensors");
    throw PythonError();
  }
}

void Module::add(const char* name, Py_ssize_t count, std::function<Object(PyObject* const*)> body) {
  const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_bound));
  auto bound = std::make_unique<Bound>(
      Bound{{name, entry, METH_FASTCALL, nullptr}, count, std::move(body), translate_});
  PyMethodDef* method = &bound->method;
  const Object function = own(PyCFunction_NewEx(method, cast(std::move(bound)).get(), nullptr));
  if (PyModule_AddObjectRef(module_.get(), name, function.get()) != 0) throw PythonError();
}

}  // namespace koila::python
