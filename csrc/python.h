// What the bindings share.
#pragma once

#include <pybind11/pybind11.h>

#include <climits>
#include <cstdint>
#include <exception>

namespace ddpwatch {

namespace py = pybind11;

// Not gil_scoped_release: Python ends a daemon thread that wants the GIL during shutdown, and
// ending a thread inside a destructor aborts the process.
template <class Work>
void without_gil(Work work) {
  PyThreadState* const state = PyEval_SaveThread();
  std::exception_ptr error;
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

// Never freed: a static py::object would outlive the interpreter.
inline PyObject* name(const char* text) { return PyUnicode_InternFromString(text); }

inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object get(py::handle object, PyObject* attribute) {
  return checked(PyObject_GetAttr(object.ptr(), attribute));
}

inline py::object target_of(py::handle weak_reference) {
  return checked(PyObject_CallNoArgs(weak_reference.ptr()));
}

inline uint64_t number_of(py::handle integer) {
  const unsigned long number = PyLong_AsUnsignedLong(integer.ptr());
  if (number == ULONG_MAX && PyErr_Occurred()) throw py::error_already_set();
  return number;
}

// False if Python raises an Exception within `work`. KeyboardInterrupt passes.
template <class Work>
bool unless_it_raises(Work work) {
  try {
    return work();
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const py::builtin_exception&) {
  }
  return false;
}

void bind_tensors(py::module_& module);
void bind_step_history(py::module_& module);

}  // namespace ddpwatch
