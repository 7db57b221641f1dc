// Finds the memory of tensors and samples it. This runs at every step.
#pragma once

#include <pybind11/stl.h>

#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "sample.h"
#include "tensors.h"
#ifdef DDPWATCH_CUDA_ARCHITECTURES
#include "cuda/launch.h"
#endif

namespace ddpwatch {

using Request = std::tuple<uint16_t, uint8_t, std::vector<py::handle>>;

// Takes one step of a path. What is missing is None.
inline py::object follow(py::handle value, py::handle key, bool first) {
  static PyObject* const kGet = name("get");
  if (value.is_none()) return py::none();
  if (PyLong_CheckExact(key.ptr())) {
    return checked(PySequence_GetItem(value.ptr(), Py_ssize_t(number_of(key))));
  }
  if (first) return get(value, key.ptr());
  if (!PyDict_Check(value.ptr())) {
    return checked(PyObject_CallMethodOneArg(value.ptr(), kGet, key.ptr()));
  }
  PyObject* const found = PyDict_GetItemWithError(value.ptr(), key.ptr());
  if (!found && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(found ? found : Py_None);
}

// ddpwatch/_native.pyi documents it.
class SampleReader {
 public:
  SampleReader(py::object torch, const std::vector<Request>& requests, uintptr_t rows, int device,
               py::object stream_of)
      : held_(std::move(torch)),
        torch_(held_.cast<const Tensors&>()),
        rows_(reinterpret_cast<uint64_t*>(rows)),
        device_(device),
        stream_of_(std::move(stream_of)) {
    for (const auto& [column, runs, path] : requests) {
      if (path.size() > kLongestPath) throw std::invalid_argument("a path is too long");
      tasks_.push_back({nullptr, 0, Format::kOpaque, column, runs, kUnreadable});
      if (path.empty() && first_with_path_ == paths_.size()) ++first_with_path_;
      paths_.push_back(path);
      for (const py::handle key : path) {
        if (!PyObject_IS_GC(key.ptr()))
          held_keys_.push_back(py::reinterpret_borrow<py::object>(key));
      }
    }
  }

  void read(const py::list& values, size_t start) {
    if (values.size() != tasks_.size()) throw std::invalid_argument("each request needs a value");
    read_first(values, start);
  }

  // The same for the first few requests.
  void read_first(const py::list& values, size_t start) {
    if (values.size() > tasks_.size()) throw std::invalid_argument("each value needs a request");
    if (values.size() > first_with_path_) {
      torch_.without_overrides([&] { locate_all(values, rows_ + start); });
    } else {
      locate_all(values, rows_ + start);
    }
    sample(values.size(), rows_ + start);
  }

 private:
  static constexpr size_t kLongestPath = 4;

  // The objects along the last path that was followed. Neighbours share most of theirs.
  struct Trail {
    PyObject* root = nullptr;
    PyObject* keys[kLongestPath] = {};
    py::object found[kLongestPath + 1];
    size_t length = 0;

    py::handle end_of(py::handle value, const std::vector<py::handle>& path) {
      if (path.empty()) return value;
      if (value.ptr() != root) {
        found[0] = PyWeakref_CheckRef(value.ptr()) ? target_of(value)
                                                   : py::reinterpret_borrow<py::object>(value);
        root = value.ptr();
        length = 0;
      }
      for (size_t i = 0; i < path.size(); ++i) {
        if (i < length && keys[i] == path[i].ptr()) continue;
        length = i;
        found[i + 1] = follow(found[i], path[i], i == 0);
        keys[length++] = path[i].ptr();
      }
      return found[path.size()];
    }
  };

  void locate_all(const py::list& values, uint64_t* row) {
    Trail trail;
    for (size_t i = 0; i < values.size(); ++i) {
      SampleTask& task = tasks_[i];
      const bool located = unless_it_raises([&] {
        const py::handle value = trail.end_of(PyList_GET_ITEM(values.ptr(), i), paths_[i]);
        if (task.runs || !(PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()))) {
          return locate(py::reinterpret_borrow<py::object>(value), task);
        }
        // A number needs no task, and goes straight into the row.
        row[task.column] = word_of(py::float_(py::reinterpret_borrow<py::object>(value)));
        return false;
      });
      if (!located) task.place = kUnreadable;
    }
  }

  void sample(size_t count, uint64_t* row) const {
    std::vector<SampleTask> on_device;
    for (size_t i = 0; i < count; ++i) {
      const SampleTask& task = tasks_[i];
      if (task.place == kHost) row[task.column] = token_of(task, sample_sums(task, 0, 1));
      if (task.place == kDevice) on_device.push_back(task);
    }
    if (!on_device.empty()) launch(on_device, row);
  }

  // Storage may be freed or moved at any time, so the last answer is never used again.
  bool locate(py::object tensor, SampleTask& task) const {
    static PyObject* const kLocal = name("_local_tensor");
    if (tensor.is_none()) {
      task = {nullptr, 0, Format::kOpaque, task.column, task.runs, kHost};
      return task.runs;
    }
    if (!torch_.is_plain(tensor)) tensor = py::getattr(tensor, py::handle(kLocal), py::none());
    Memory memory;
    const bool may_fail = task.place == kUnreadable || !task.data;
    if (!torch_.describe(tensor, memory, may_fail) || memory.span.strides.item_bytes) return false;
    const Span& span = memory.span;
    const Place place = memory.device_type == kCpu ? kHost : kDevice;
    task = {span.data, span.nbytes, span.format, task.column, task.runs, place};
    const bool is_scalar = (span.format == Format::kFloat32 && span.nbytes == 4) ||
                           (span.format == Format::kFloat64 && span.nbytes == 8);
    const bool ours = memory.device_type == kCuda && memory.device_index == device_;
    return (task.runs || is_scalar) && (place == kHost || ours);
  }

  void launch([[maybe_unused]] const std::vector<SampleTask>& tasks,
              [[maybe_unused]] uint64_t* row) const {
#ifdef DDPWATCH_CUDA_ARCHITECTURES
    void* const stream = reinterpret_cast<void*>(stream_of_(device_).cast<uintptr_t>());
    bool queued = false;
    without_gil([&] { queued = cuda::launch_samples(tasks, device_, stream, row); });
    if (queued) rows_[kLastQueued] = uint64_t(row + tasks.back().column - rows_);
#endif
  }

  static constexpr size_t kLastQueued = 1;
  static constexpr int32_t kCpu = 0, kCuda = 1;  // c10::DeviceType

  const py::object held_;
  const Tensors& torch_;
  uint64_t* const rows_;
  const int device_;
  const py::object stream_of_;
  std::vector<SampleTask> tasks_;
  std::vector<std::vector<py::handle>> paths_;
  // Not the tensors: the garbage collector could not see a cycle that leads through here.
  std::vector<py::object> held_keys_;
  size_t first_with_path_ = 0;
};

}  // namespace ddpwatch
