// Finds where a tensor's memory is. Each Python method of a tensor takes as long as ten calls of
// torch's stable C interface, so that is used. It is looked up at run time, and one build serves
// every version of torch.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <optional>
#include <string>

#include "python.h"
#include "span.h"

namespace ddpwatch {

// A method or a property of torch.Tensor. Holding it saves a lookup for each tensor.
class Member {
 public:
  Member(py::handle type, const char* name)
      : member_(type.attr(name)),
        is_method_(PyCallable_Check(member_.ptr())),
        get_(Py_TYPE(member_.ptr())->tp_descr_get) {}

  py::object operator()(py::handle tensor) const {
    return checked(is_method_ ? PyObject_CallOneArg(member_.ptr(), tensor.ptr())
                              : get_(member_.ptr(), tensor.ptr(), nullptr));
  }

  bool holds(py::handle tensor) const { return (*this)(tensor).ptr() == Py_True; }

 private:
  py::object member_;
  bool is_method_;
  descrgetfunc get_;
};

// One of the functions aoti_torch_get_*, which take the address of an at::Tensor.
template <class Value>
class Getter {
 public:
  Getter(void* library, const std::string& name)
      : get_(reinterpret_cast<Function>(dlsym(library, ("aoti_torch_get_" + name).c_str()))) {
    if (!get_) throw py::import_error("this torch lacks the function aoti_torch_get_" + name);
  }

  Value operator()(const void* tensor) const {
    Value value;
    if (get_(tensor, &value)) throw py::value_error("torch cannot describe this tensor");
    return value;
  }

 private:
  using Function = int32_t (*)(const void*, Value*);
  Function get_;
};

// What a kernel needs to read a tensor where it lies.
struct Memory {
  Span span;
  int32_t device_type, device_index;
  bool is_complex;
  bool has_offset = false;  // within its storage
};

// ddpwatch/_native.pyi documents it.
class Tensors {
 public:
  Tensors(const py::tuple& plain_types, const py::object& example, uintptr_t library,
          py::dict formats, py::object disabler)
      : plain_types_(plain_types),
        formats_(std::move(formats)),
        disabler_(std::move(disabler)),
        library_(reinterpret_cast<void*>(library)),
        handle_offset_(find_handle(example)) {}

  // Turns off `__torch_function__`, which slows each method under `set_default_device`.
  template <class Work>
  void without_overrides(Work work) const {
    static PyObject *const kEnter = name("__enter__"), *const kExit = name("__exit__");
    const py::object context = checked(PyObject_CallNoArgs(disabler_.ptr()));
    checked(PyObject_CallMethodNoArgs(context.ptr(), kEnter));
    try {
      work();
    } catch (const std::exception&) {
      checked(PyObject_CallMethodNoArgs(context.ptr(), kExit));
      throw;
    }
    checked(PyObject_CallMethodNoArgs(context.ptr(), kExit));
  }

  bool is_plain(py::handle tensor) const {
    const auto* const type = reinterpret_cast<PyObject*>(Py_TYPE(tensor.ptr()));
    return type == PyTuple_GET_ITEM(plain_types_.ptr(), 0) ||
           type == PyTuple_GET_ITEM(plain_types_.ptr(), 1);
  }

  // Call it for each item of a list, in order, since a large model's tensors are not in the cache.
  // It fetches the Python object, later its TensorImpl, and last what should be its StorageImpl.
  void prefetch_after(const py::list& tensors, size_t position) const {
    constexpr size_t kAhead = 3, kStorageWord = 2;
    if (position + 3 * kAhead >= tensors.size()) return;
    PyObject** const items = &PyList_GET_ITEM(tensors.ptr(), position);
    const auto fetch = [](const void* object, int lines) {
      while (lines--) __builtin_prefetch(static_cast<const char*>(object) + 64 * lines);
    };
    fetch(items[3 * kAhead], 1);
    if (is_plain(items[2 * kAhead])) fetch(implementation_of(items[2 * kAhead]), 4);
    if (is_plain(items[kAhead])) fetch(implementation_of(items[kAhead])[kStorageWord], 2);
  }

  // Calls `visit` with numbers that tell its dtype and shape.
  template <class Visitor>
  void visit_form(py::handle tensor, Visitor visit) const {
    if (is_plain(tensor) && !is_nested.holds(tensor)) {
      const void* const handle = handle_of(tensor);
      visit(dtype_(handle));
      std::for_each_n(sizes_(handle), dim_(handle), visit);
    } else {
      visit(reinterpret_cast<uintptr_t>(dtype(tensor).ptr()));
      for (const py::handle size : py::tuple(shape(tensor))) visit(number_of(size));
    }
  }

  // False if its memory is missing or needs a copy. It does not look for lazy views. It throws for
  // a tensor without storage, such as a sparse one. torch then also prints an error, unless the
  // slower way is taken that `may_fail` asks for. For a nested tensor, it prints one in any case.
  bool describe(py::handle tensor, Memory& memory, bool may_fail) const {
    if (!is_plain(tensor)) return false;
    const void* const handle = handle_of(tensor);
    const uint64_t address = may_fail ? number_of(data_ptr_(tensor)) : address_(handle);
    const Elements& elements = elements_of(tensor, dtype_(handle));
    if (!elements.item_bytes) return false;
    memory = {{reinterpret_cast<const uint8_t*>(address), 0, 0, elements.format},
              device_type_(handle),
              device_index_(handle),
              elements.is_complex};
    const uint64_t reach = measure(handle, elements.item_bytes, memory.span);
    const uint64_t start = uint64_t(storage_offset_(handle)) * elements.item_bytes;
    memory.has_offset = start != 0;
    // Without memory (meta, or freed) the address is null plus the offset.
    return reach && address > start && start + reach <= uint64_t(storage_size_(handle));
  }

 private:
  // How a dtype is read. The item size of a quantized one is 0.
  struct Elements {
    Format format;
    uint32_t item_bytes;
    bool is_complex;
  };

  // A Python tensor holds an at::Tensor, which is one pointer: the value of `_cdata`.
  static size_t find_handle(py::handle tensor) {
    const auto* const words = reinterpret_cast<const uint64_t*>(tensor.ptr());
    const uint64_t* const end = words + Py_TYPE(tensor.ptr())->tp_basicsize / sizeof(uint64_t);
    const uint64_t* const found = std::find(words, end, number_of(tensor.attr("_cdata")));
    if (found == end) throw py::import_error("this torch's tensors hold no at::Tensor");
    return size_t(found - words) * sizeof(uint64_t);
  }

  const void* handle_of(py::handle tensor) const {
    return reinterpret_cast<const char*>(tensor.ptr()) + handle_offset_;
  }

  const void* const* implementation_of(py::handle tensor) const {
    return *static_cast<const void* const* const*>(handle_of(tensor));
  }

  const Elements& elements_of(py::handle tensor, int32_t code) const {
    std::optional<Elements>& known = dtypes_[uint8_t(code)];
    if (known) return *known;
    const py::object type = dtype(tensor);
    if (!formats_.contains(type)) return known.emplace();
    return known.emplace(Elements{Format(number_of(formats_[type])),
                                  uint32_t(number_of(type.attr("itemsize"))),
                                  type.attr("is_complex").cast<bool>()});
  }

  // Sets the span's length, and its strides unless it is contiguous. Returns the bytes from its
  // first element to the end of its last, or 0 if it is empty or no kernel takes its strides.
  uint64_t measure(const void* handle, uint32_t item_bytes, Span& span) const {
    const int64_t *const sizes = sizes_(handle), *const steps = strides_(handle);
    uint64_t joined_sizes[kAxes] = {1, 1, 1, 1}, joined_steps[kAxes] = {1};
    uint64_t elements = 1, last = 0;
    unsigned axes = 0;
    for (int64_t dim = dim_(handle); dim-- > 0;) {
      const uint64_t size = sizes[dim], step = steps[dim];
      if (size == 1) continue;
      // Axes that can be walked as one are joined.
      if (!axes || step != joined_sizes[axes - 1] * joined_steps[axes - 1]) {
        if (axes == kAxes) return 0;
        joined_steps[axes++] = step;
      }
      joined_sizes[axes - 1] *= size;
      elements *= size;
      last += (size - 1) * step;
    }
    span.nbytes = elements * item_bytes;
    if (!elements || (axes <= 1 && joined_steps[0] == 1)) return span.nbytes;
    const bool aligned = reinterpret_cast<uintptr_t>(span.data) % item_bytes == 0;
    if (!aligned || item_bytes > 8 || std::max(elements, last) > UINT32_MAX) return 0;
    span.strides.item_bytes = item_bytes;
    std::copy_n(joined_sizes, kAxes, span.strides.sizes);
    std::copy_n(joined_steps, kAxes, span.strides.steps);
    return (last + 1) * item_bytes;
  }

  Member member(const char* name) const { return {plain_types_[0], name}; }

  const py::tuple plain_types_;
  const py::dict formats_;
  const py::object disabler_;
  void* const library_;
  const size_t handle_offset_;
  mutable std::optional<Elements> dtypes_[256];  // by torch's number, as they are met
  const Member data_ptr_ = member("data_ptr");
  const Getter<uintptr_t> address_{library_, "data_ptr"};
  const Getter<int32_t> dtype_{library_, "dtype"}, device_type_{library_, "device_type"},
      device_index_{library_, "device_index"};
  const Getter<int64_t> dim_{library_, "dim"}, storage_offset_{library_, "storage_offset"},
      storage_size_{library_, "storage_size"};
  const Getter<int64_t*> sizes_{library_, "sizes"}, strides_{library_, "strides"};

 public:
  const Member dtype = member("dtype"), device = member("device"), shape = member("shape"),
               is_nested = member("is_nested"), is_neg = member("is_neg"),
               is_conj = member("is_conj"), requires_grad = member("requires_grad");
};

}  // namespace ddpwatch
