#pragma once

// C++ functions as Python's, by the limited API, so that one file serves Python 3.10 and later.
// pybind11 cannot do that, and nanobind only with a second package at run time.

#include <ATen/core/Tensor.h>
#include <Python.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <typeinfo>
#include <utility>
#include <vector>

namespace koila::python {

/// A reference of its own. Dropping it needs the GIL.
using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

/// Takes a new reference that the C API gave. If that is null, it throws PythonError.
Object own(PyObject* result);

/// Python's pending error, on its way through C++. It may be dropped without the GIL.
class PythonError : public std::exception {
 public:
  PythonError();
  void restore() const;
  [[nodiscard]] const char* what() const noexcept override { return text_->c_str(); }

 private:
  std::shared_ptr<PyObject> error_;
  std::shared_ptr<const std::string> text_;
};

class WithGil {
 public:
  WithGil() = default;
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = PyGILState_Ensure();
};

using WithoutGil = std::unique_ptr<PyThreadState, decltype(&PyEval_RestoreThread)>;
WithoutGil without_gil();

bool is_tensor(PyObject* value);

/// A `bytes`, where std::string is a `str`.
struct Bytes {
  std::string data;
};

// From Python. A C++ object is in a capsule, and a PyObject* is borrowed.

void load(PyObject* value, std::int64_t& into);
void load(PyObject* value, std::size_t& into);
void load(PyObject* value, bool& into);
void load(PyObject* value, std::string& into);
void load(PyObject* value, at::Tensor& into);
inline void load(PyObject* value, PyObject*& into) { into = value; }

template <class Held>
void load(PyObject* value, const Held*& into) {
  into = static_cast<const Held*>(PyCapsule_GetPointer(value, typeid(Held).name()));
  if (into == nullptr) throw PythonError();
}

template <class Item>
void load(PyObject* value, std::vector<Item>& into) {
  const Object items = own(PySequence_Tuple(value));
  into.resize(PyTuple_Size(items.get()));
  for (Py_ssize_t i = 0; i < std::ssize(into); ++i) load(PyTuple_GetItem(items.get(), i), into[i]);
}

// To Python.

Object none();
Object cast(std::int64_t value);
Object cast(std::size_t value);
Object cast(bool value);
Object cast(const std::string& value);
Object cast(const Bytes& value);
Object cast(const at::Tensor& value);
inline Object cast(Object value) { return value; }

template <class Held>
Object cast(std::unique_ptr<Held> value) {
  Object capsule = own(PyCapsule_New(value.get(), typeid(Held).name(), [](PyObject* self) {
    delete static_cast<Held*>(PyCapsule_GetPointer(self, typeid(Held).name()));
  }));
  std::ignore = value.release();
  return capsule;
}

template <class Item>
Object cast(const std::vector<Item>& items) {
  Object list = own(PyList_New(std::ssize(items)));
  for (Py_ssize_t i = 0; i < std::ssize(items); ++i)
    PyList_SetItem(list.get(), i, cast(items[i]).release());
  return list;
}

template <class Key, class Item>
Object cast(const std::map<Key, Item>& items) {
  Object dictionary = own(PyDict_New());
  for (const auto& [key, item] : items) {
    if (PyDict_SetItem(dictionary.get(), cast(key).get(), cast(item).get()) != 0)
      throw PythonError();
  }
  return dictionary;
}

template <class Item>
Object cast(const std::optional<Item>& item) {
  return item ? cast(*item) : none();
}

template <class First, class Second>
Object cast(const std::pair<First, Second>& pair) {
  return own(PyTuple_Pack(2, cast(pair.first).get(), cast(pair.second).get()));
}

template <class... Arguments>
Object call(PyObject* function, const Arguments&... arguments) {
  return own(PyObject_CallFunctionObjArgs(function, cast(arguments).get()..., nullptr));
}

/// Sets Python's error from the exception that is being handled.
using Translator = void (*)();
/// As PyTorch does, for its own exceptions and the standard ones.
void translate_as_torch();

enum class Gil : std::uint8_t { held, released };

/// A module that is being filled.
class Module {
 public:
  Module(PyModuleDef& definition, Translator translate);

  template <class Function>
  void define(const char* name, Function function, Gil gil = Gil::held) {
    add_typed(name, std::function(std::move(function)), gil);
  }
  PyObject* release() { return module_.release(); }

 private:
  void add(const char* name, Py_ssize_t count, std::function<Object(PyObject* const*)> body);

  template <class Result, class... Parameters>
  void add_typed(const char* name, std::function<Result(Parameters...)> function, Gil gil) {
    add(name, sizeof...(Parameters), [function, gil](PyObject* const* given) {
      std::tuple<std::remove_cvref_t<Parameters>...> arguments;
      std::apply([&](auto&... each) { (load(*given++, each), ...); }, arguments);
      const auto run = [&] {
        const WithoutGil released = gil == Gil::held ? WithoutGil(nullptr, nullptr) : without_gil();
        return std::apply(function, arguments);
      };
      if constexpr (std::is_void_v<Result>) {
        run();
        return none();
      } else {
        return cast(run());
      }
    });
  }

  Object module_;
  Translator translate_;
};

}  // namespace koila::python
