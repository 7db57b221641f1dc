// Lists a model's tensors, and turns tensors into spans. In Python, these two loops would take most
// of a check's host time. ddpwatch/_native.pyi documents them.
#include <unordered_set>
#include <vector>

#include "tensors.h"

namespace ddpwatch {
namespace {

// A fingerprint gives the size of a scalar, such as Adam's `step`, so those get no checksum.
constexpr uint64_t kScalarBytes = 8;

// `is_neg` is slow. Only the private `_neg_view` makes a negative view without an offset, and a
// checksum, which is never stored, can take such a view's bytes as they are.
bool is_lazy_view(const Tensors& torch, py::handle tensor, const Memory& memory, bool checksums) {
  return ((memory.has_offset || !checksums) && torch.is_neg.holds(tensor)) ||
         (memory.is_complex && torch.is_conj.holds(tensor));
}

// The spans of one kind on one device, and the Python object that they go to, which may be None.
class Destination {
 public:
  Destination(const Memory& memory, py::object spans) : kind_(memory), spans_(std::move(spans)) {
    if (spans_.is_none()) return;
    tensors_ = spans_.attr("tensors");
    positions_ = spans_.attr("positions");
    strides_ = spans_.attr("strides");
  }

  bool is_for(const Memory& memory) const {
    return memory.device_type == kind_.device_type && memory.device_index == kind_.device_index &&
           !memory.span.strides.item_bytes == !kind_.span.strides.item_bytes;
  }

  bool add(size_t position, py::handle tensor, const Span& span, bool checksum) {
    if (spans_.is_none()) return false;
    const uint64_t request = uint64_t(span.format) + checksum * kChecksumRequest;
    table_.insert(table_.end(), {reinterpret_cast<uintptr_t>(span.data), span.nbytes, 0, request});
    tensors_.append(tensor);
    positions_.append(py::int_(position));
    if (span.strides.item_bytes) {
      strides_.append(py::bytes(reinterpret_cast<const char*>(&span.strides), sizeof(Strides)));
    }
    return true;
  }

  void finish() const {
    if (table_.empty()) return;
    const py::ssize_t nbytes = table_.size() * sizeof(uint64_t);
    spans_.attr("table").attr("frombytes")(py::memoryview::from_memory(table_.data(), nbytes));
  }

 private:
  Memory kind_;
  py::object spans_;
  py::list tensors_, positions_, strides_;
  std::vector<uint64_t> table_;
};

py::list add_spans(const Tensors& torch, const py::object& sequence, bool checksums,
                   const py::function& spans_for) {
  const py::list tensors = sequence;
  std::vector<Destination> known;
  const auto destination = [&](py::handle tensor, const Memory& memory) -> Destination& {
    for (Destination& each : known) {
      if (each.is_for(memory)) return each;
    }
    const bool strided = memory.span.strides.item_bytes;
    return known.emplace_back(memory, spans_for(torch.device(tensor), strided));
  };
  py::list others;
  for (size_t position = 0; position < tensors.size(); ++position) {
    torch.prefetch_after(tensors, position);
    const py::object tensor = tensors[position];
    Memory memory;
    const bool in_place = unless_it_raises([&] {
      return torch.is_plain(tensor) && !torch.is_nested.holds(tensor) &&
             torch.describe(tensor, memory, true) &&
             !is_lazy_view(torch, tensor, memory, checksums);
    });
    const bool checksum = in_place && checksums && memory.span.nbytes > kScalarBytes;
    if (!(in_place && destination(tensor, memory).add(position, tensor, memory.span, checksum))) {
      others.append(position);
    }
  }
  for (const Destination& each : known) each.finish();
  return others;
}

// Hashes what is registered in some modules, and in those within them.
class ModuleWalk {
 public:
  explicit ModuleWalk(const Tensors& torch) : torch_(torch) {}

  // False if a registry is no dict, as in a ScriptModule.
  bool run(const py::list& roots) {
    for (const py::handle root : roots) reach(root);
    for (size_t next = 0; next < modules_.size(); ++next) {
      static PyObject *const kParameters = name("_parameters"), *const kBuffers = name("_buffers"),
                             *const kModules = name("_modules");
      for (PyObject* const which : {kParameters, kBuffers, kModules}) {
        const py::object registry = get(modules_[next], which);
        if (!PyDict_Check(registry.ptr())) return false;
        note(which);
        for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(registry)) {
          if (value.is_none()) continue;
          note(uint64_t(py::hash(key)));
          which == kModules ? reach(value) : add(value);
        }
      }
    }
    for (size_t position = 0; position < tensors.size(); ++position) {
      torch_.prefetch_after(tensors, position);
      const py::object tensor = tensors[position];
      note(torch_.requires_grad(tensor).ptr());
      torch_.visit_form(tensor, [this](uint64_t number) { note(number); });
    }
    return true;
  }

  py::list tensors;
  uint64_t hash = 0;

 private:
  void note(uint64_t value) { hash = mix(hash + value + kKeyStep); }
  void note(const void* identity) { note(uint64_t{reinterpret_cast<uintptr_t>(identity)}); }

  void reach(py::handle module) {
    note(module.ptr());
    note(Py_TYPE(module.ptr()));
    // A module that nothing else refers to cannot be reached twice.
    if (Py_REFCNT(module.ptr()) == 1 || seen_.insert(module.ptr()).second) {
      modules_.push_back(py::reinterpret_borrow<py::object>(module));
    }
  }

  void add(py::handle tensor) {
    tensors.append(tensor);
    note(tensor.ptr());
  }

  const Tensors& torch_;
  std::vector<py::object> modules_;
  std::unordered_set<PyObject*> seen_;
};

py::object registered_in(const Tensors& torch, const py::list& roots) {
  ModuleWalk walk(torch);
  if (!unless_it_raises([&] { return walk.run(roots); })) return py::none();
  return py::make_tuple(walk.tensors, walk.hash);
}

}  // namespace

void bind_tensors(py::module_& module) {
  module.attr("SCALAR_BYTES") = kScalarBytes;
  py::class_<Tensors>(module, "Tensors", py::module_local())
      .def(py::init<const py::tuple&, const py::object&, uintptr_t, py::dict, py::object>())
      .def("add_spans", add_spans)
      .def("registered_in", registered_in);
}

}  // namespace ddpwatch
