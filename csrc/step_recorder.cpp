// Writes the rows of the step history. This runs in every step, which is why it is not written in
// Python. ddpwatch/_native.pyi documents the classes, and ddpwatch/core/step_history.py the words
// of a row.
#include <algorithm>
#include <optional>

#include "sample_reader.h"

namespace ddpwatch {
namespace {

using Count = std::optional<int64_t>;

// What is followed of one watched optimizer from step to step.
struct OptimizerState {
  // A torch optimizer that is the watched one, or inside it.
  struct Holder {
    py::object reference;
    size_t groups;
    PyObject* state;  // only compared
  };

  OptimizerState(uint64_t own_bit, bool is_even, const py::list& optimizers, py::list all)
      : bit(own_bit), even(is_even), stateful(std::move(all)) {
    for (const py::handle reference : optimizers) {
      const py::object optimizer = target_of(reference);
      holders.push_back({py::reinterpret_borrow<py::object>(reference), groups_of(optimizer),
                         state_of(optimizer).ptr()});
    }
  }

  static py::object state_of(py::handle optimizer) {
    static PyObject* const kState = name("state");
    return get(optimizer, kState);
  }

  static size_t groups_of(py::handle optimizer) {
    static PyObject* const kGroups = name("param_groups");
    return py::len(get(optimizer, kGroups));
  }

  bool has_other_groups() const {
    return std::any_of(holders.begin(), holders.end(), [](const Holder& holder) {
      return groups_of(target_of(holder.reference)) != holder.groups;
    });
  }

  // Whether `load_state_dict` has replaced a state since the last call.
  bool was_loaded() {
    bool loaded = false;
    for (Holder& holder : holders) {
      PyObject* const state = state_of(target_of(holder.reference)).ptr();
      loaded |= std::exchange(holder.state, state) != state;
    }
    return loaded;
  }

  size_t size() const {
    size_t parameters = 0;
    for (const py::handle reference : stateful) {
      const py::object optimizer = target_of(reference);
      if (!optimizer.is_none()) parameters += py::len(state_of(optimizer));
    }
    return parameters;
  }

  const uint64_t bit;
  const bool even;
  const py::list stateful;
  std::vector<Holder> holders;
  size_t last_size = 0, planned_size = 0;
};

// The indices of a row's words.
struct Columns {
  explicit Columns(py::handle module) : module_(module) {}

  size_t operator[](const char* word) const { return number_of(module_.attr(word)); }

  const py::handle module_;
  const size_t step = (*this)["STEP"], collectives = (*this)["COLLECTIVES"],
               before_update = (*this)["BEFORE_UPDATE"], in_backward = (*this)["IN_BACKWARD"],
               stepped = (*this)["STEPPED"], reset = (*this)["RESET"], cleared = (*this)["CLEARED"],
               has_state = (*this)["HAS_STATE"], replayed = (*this)["REPLAYED"],
               to_leaving = (*this)["LEAVING"] - (*this)["ENTERING"], rows = (*this)["MAX_ROWS"];
};

class StepRecorder {
 public:
  StepRecorder(py::handle columns, py::object memory, const py::object& callbacks,
               std::vector<SampleReader> first_layer, std::vector<SampleReader> last_layers)
      : columns_(columns),
        memory_(std::move(memory)),
        rows_(reinterpret_cast<uint64_t*>(number_of(memory_.attr("address")))),
        row_words_(number_of(memory_.attr("row_words"))),
        on_gpu_(!memory_.attr("gpu").is_none()),
        is_capturing_(callbacks.attr("is_capturing")),
        after_backward_(callbacks.attr("after_backward")),
        measure_(callbacks.attr("measure")),
        on_fault_(callbacks.attr("on_fault")),
        first_layer_(std::move(first_layer)),
        last_layers_(std::move(last_layers)),
        last_read_(last_layers_.size() / 2) {}

  size_t start() const { return start_; }

  void begin_row(uint64_t step) {
    step_ = step;
    start_ = (1 + step % columns_.rows) * row_words_;
    std::fill_n(rows_ + start_, row_words_, 0);
    passes_ = 0;
  }

  bool before_update(OptimizerState* state, SampleReader* reader, const py::list& values,
                     Count collectives, bool replayed) {
    const size_t size = state ? state->size() : 0;
    if (state && (size != state->planned_size || state->has_other_groups())) return false;
    at_update = collectives;
    if (collectives && !word(columns_.collectives)) word(columns_.collectives) = 1 + *collectives;
    word(columns_.replayed) |= replayed;
    if (state) {
      const bool shrunk = size < state->last_size;
      word(columns_.stepped) |= state->bit;
      if (state->was_loaded() || shrunk) word(columns_.reset) |= state->bit;
      if (shrunk && (state->even || !size)) word(columns_.cleared) |= state->bit;
      if (!shrunk && size) word(columns_.has_state) |= state->bit;
    }
    if (reader) reader->read(values, start_);
    return true;
  }

  void after_update(OptimizerState& state, SampleReader* reader, const py::list& weights) {
    state.last_size = state.size();
    if (reader) reader->read_first(weights, start_ + columns_.to_leaving);
  }

  void end_step() {
    if (at_update && *at_update >= at_last_update) {
      word(columns_.before_update) = 1 + *at_update - at_last_update;
      at_last_update = *at_update;
    }
    word(columns_.step) = step_;
    begin_row(step_ + 1);
  }

  // `self` is this object, which the end of the backward pass calls.
  void on_gradient(py::handle self, const py::object& gradient, size_t source, py::handle group) {
    static PyObject* const kAfterPass = name("after_pass");
    if (gradient.is_none() || (on_gpu_ && is_capturing_().cast<bool>())) return;
    py::list values;
    values.append(gradient);
    if (source) {
      const bool again = std::exchange(last_read_.at(source - 1), step_) == step_;
      return last_layers_[2 * (source - 1) + again].read(values, start_);
    }
    first_layer_[std::min(passes_, first_layer_.size() - 1)].read(values, start_);
    if (!passes_++ && measures) measure_(gradient);
    // DDP's own record of a reduction takes time in proportion to the number of tensors.
    if (const Count count = collectives_on(group)) {
      group_ = py::reinterpret_borrow<py::object>(group);
      at_first_layer_ = *count;
      checked(PyObject_CallOneArg(after_backward_.ptr(), get(self, kAfterPass).ptr()));
    }
  }

  void after_pass() {
    if (const Count count = collectives_on(std::exchange(group_, py::none()))) {
      word(columns_.in_backward) = 1 + *count - at_first_layer_;
    }
  }

  // A backward pass must not fail for ddpwatch's sake.
  template <class Work>
  void contain(Work work) {
    try {
      work();
    } catch (py::error_already_set& error) {
      if (!error.matches(PyExc_Exception)) throw;
      on_fault_(error.value());
    } catch (const std::exception& error) {
      on_fault_(py::handle(PyExc_RuntimeError)(error.what()));
    }
  }

  bool measures = false;
  Count at_update;
  int64_t at_last_update = 0;

 private:
  uint64_t& word(size_t column) { return rows_[start_ + column]; }

  static Count collectives_on(py::handle reference) {
    static PyObject* const kCount = name("_get_sequence_number_for_group");
    const py::object group = reference.is_none() ? py::none() : target_of(reference);
    if (group.is_none()) return {};
    return number_of(checked(PyObject_CallMethodNoArgs(group.ptr(), kCount)));
  }

  const Columns columns_;
  const py::object memory_;
  uint64_t* const rows_;
  const size_t row_words_;
  const bool on_gpu_;
  const py::object is_capturing_, after_backward_, measure_, on_fault_;
  std::vector<SampleReader> first_layer_, last_layers_;
  std::vector<uint64_t> last_read_;  // by source after the first, the step in which it was read
  uint64_t step_ = 0;
  size_t start_ = 0, passes_ = 0;
  py::object group_ = py::none();
  int64_t at_first_layer_ = 0;
};

}  // namespace

void bind_step_history(py::module_& module) {
  py::class_<SampleReader>(module, "SampleReader", py::module_local())
      .def(py::init<py::object, const std::vector<Request>&, uintptr_t, int, py::object>())
      .def("read", &SampleReader::read);

  py::class_<OptimizerState>(module, "OptimizerState", py::module_local())
      .def(py::init<uint64_t, bool, const py::list&, py::list>())
      .def("size", &OptimizerState::size)
      .def_readwrite("last_size", &OptimizerState::last_size)
      .def_readwrite("planned_size", &OptimizerState::planned_size);

  py::class_<StepRecorder>(module, "StepRecorder", py::module_local())
      .def(py::init<py::handle, py::object, const py::object&, std::vector<SampleReader>,
                    std::vector<SampleReader>>())
      .def_property_readonly("start", &StepRecorder::start)
      .def_readwrite("measures", &StepRecorder::measures)
      .def_readwrite("at_update", &StepRecorder::at_update)
      .def_readwrite("at_last_update", &StepRecorder::at_last_update)
      .def("begin_row", &StepRecorder::begin_row)
      .def("before_update", &StepRecorder::before_update)
      .def("after_update", &StepRecorder::after_update)
      .def("end_step", &StepRecorder::end_step)
      .def("end_ordinary_step",
           [](StepRecorder& self, OptimizerState& state, SampleReader* reader,
              const py::list& weights) {
             self.contain([&] { self.after_update(state, reader, weights); });
             self.end_step();
           })
      .def("on_gradient",
           [](py::handle object, py::handle find, py::handle owner, size_t source,
              py::handle group) {
             auto& self = object.cast<StepRecorder&>();
             self.contain([&] {
               self.on_gradient(object, checked(PyObject_CallOneArg(find.ptr(), owner.ptr())),
                                source, group);
             });
           })
      .def("after_pass", [](StepRecorder& self) { self.contain([&] { self.after_pass(); }); });
}

}  // namespace ddpwatch
