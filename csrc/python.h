// What the bindings share.
#pragma once

#include <pybind11/pybind11.h>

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

void bind_sample_reader(py::module_& module);

}  // namespace ddpwatch
