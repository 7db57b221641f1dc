// Finds the memory of tensors and samples it. This runs at every step, where Python takes three
// times as long. It asks the tensors through their Python methods, so it links to no torch.
#include <pybind11/stl.h>

#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "python.h"
#include "sample.h"
#ifdef DDPWATCH_CUDA_ARCHITECTURES
#include "cuda/launch.h"
#endif

namespace ddpwatch {
namespace {

// Never freed: a static py::object would outlive the interpreter.
PyObject* name(const char* text) { return PyUnicode_InternFromString(text); }

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object get(py::handle object, PyObject* attribute) {
  return checked(PyObject_GetAttr(object.ptr(), attribute));
}

py::object call(py::handle object, PyObject* method) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), method));
}

// Saves looking the method up on the object.
py::object call_on(const py::object& method, py::handle object) {
  return checked(PyObject_CallOneArg(method.ptr(), object.ptr()));
}

bool is_true(const py::object& value) { return value.ptr() == Py_True; }

// ddpwatch/_native.pyi documents it.
class SampleReader {
 public:
  SampleReader(const std::vector<std::tuple<uint16_t, uint8_t, int>>& requests, uintptr_t rows,
               int device, py::tuple plain_types, py::dict formats, py::object stream_of)
      : rows_(reinterpret_cast<uint64_t*>(rows)),
        device_(device),
        plain_types_(std::move(plain_types)),
        formats_(std::move(formats)),
        stream_of_(std::move(stream_of)),
        data_ptr_(plain_types_[0].attr("data_ptr")),
        is_contiguous_(plain_types_[0].attr("is_contiguous")) {
    for (const auto& [column, runs, item] : requests) {
      tasks_.push_back({nullptr, 0, Format::kOpaque, column, runs, kUnreadable});
      items_.push_back(item);
    }
  }

  void read(const py::list& values, size_t start) {
    if (values.size() != tasks_.size()) throw std::invalid_argument("each request needs a value");
    for (size_t i = 0; i < tasks_.size(); ++i) find(values, i, rows_ + start, false);
    sample(tasks_.size(), rows_ + start);
  }

  void read_again(const py::list& values, size_t start) {
    if (values.size() > tasks_.size()) throw std::invalid_argument("each value needs a request");
    for (size_t i = 0; i < values.size(); ++i) find(values, i, rows_ + start, true);
    sample(values.size(), rows_ + start);
  }

 private:
  // Completes the i-th task. A number needs none, and goes straight into the row.
  void find(const py::list& values, size_t i, uint64_t* row, bool again) {
    SampleTask& task = tasks_[i];
    try {
      py::object value = values[i];
      if (items_[i] >= 0) value = checked(PySequence_GetItem(value.ptr(), items_[i]));
      if (task.runs || !(PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr()))) {
        return locate(std::move(value), task, again);
      }
      row[task.column] = word_of(py::float_(value));
    } catch (py::error_already_set& error) {  // It is sparse or nested, or has no storage.
      if (!error.matches(PyExc_Exception)) throw;
    }
    task.place = kUnreadable;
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

  bool is_plain(py::handle tensor) const {
    for (const py::handle type : plain_types_) {
      if (type.ptr() == reinterpret_cast<PyObject*>(Py_TYPE(tensor.ptr()))) return true;
    }
    return false;
  }

  // Storage may be freed or moved at any time, so the last answer is never taken on trust. Only
  // within one update, `again`, is the same address enough.
  void locate(py::object tensor, SampleTask& task, bool again) const {
    static PyObject *const kLocal = name("_local_tensor"), *const kBytes = name("nbytes");
    if (tensor.is_none()) {
      task = {nullptr, 0, Format::kOpaque, task.column, task.runs, task.runs ? kHost : kUnreadable};
      return;
    }
    if (!is_plain(tensor)) tensor = py::getattr(tensor, py::handle(kLocal), py::none());
    const Place place = std::exchange(task.place, kUnreadable);
    if (!is_plain(tensor)) return;
    const auto* data =
        reinterpret_cast<const uint8_t*>(call_on(data_ptr_, tensor).cast<uintptr_t>());
    bool unmoved = place != kUnreadable && data && data == task.data;
    if (!(unmoved && again)) {
      if (!is_true(call_on(is_contiguous_, tensor))) return;
      const auto nbytes = get(tensor, kBytes).cast<uint64_t>();
      unmoved &= std::exchange(task.nbytes, nbytes) == nbytes;
    }
    task.data = data;
    task.place = unmoved ? place : examine(tensor, task);
  }

  // For a tensor that is not where it was. Sets the task's format.
  Place examine(py::handle tensor, SampleTask& task) const {
    static PyObject *const kDtype = name("dtype"), *const kOffset = name("storage_offset"),
                           *const kItemSize = name("itemsize"), *const kBytes = name("nbytes"),
                           *const kStorage = name("untyped_storage"), *const kCpu = name("is_cpu"),
                           *const kCuda = name("is_cuda"), *const kIndex = name("get_device");
    const py::object dtype = get(tensor, kDtype);
    task.format = Format(formats_[dtype].cast<uint32_t>());
    const bool is_scalar = (task.format == Format::kFloat32 && task.nbytes == 4) ||
                           (task.format == Format::kFloat64 && task.nbytes == 8);
    auto offset = call(tensor, kOffset).cast<uint64_t>();
    if (offset) offset *= get(dtype, kItemSize).cast<uint64_t>();
    // Without memory (meta, or freed) the address is null plus the offset.
    if (!(task.runs || is_scalar) || reinterpret_cast<uintptr_t>(task.data) <= offset ||
        offset + task.nbytes > call(call(tensor, kStorage), kBytes).cast<uint64_t>()) {
      return kUnreadable;
    }
    if (is_true(get(tensor, kCpu))) return kHost;
    const bool ours = is_true(get(tensor, kCuda)) && call(tensor, kIndex).cast<int>() == device_;
    return ours ? kDevice : kUnreadable;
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

  uint64_t* const rows_;
  const int device_;
  const py::tuple plain_types_;
  const py::dict formats_;
  const py::object stream_of_, data_ptr_, is_contiguous_;
  std::vector<SampleTask> tasks_;
  std::vector<int> items_;
};

}  // namespace

void bind_sample_reader(py::module_& module) {
  py::class_<SampleReader>(module, "SampleReader", py::module_local())
      .def(py::init<const std::vector<std::tuple<uint16_t, uint8_t, int>>&, uintptr_t, int,
                    py::tuple, py::dict, py::object>())
      .def("read", &SampleReader::read)
      .def("read_again", &SampleReader::read_again);
}

}  // namespace ddpwatch
