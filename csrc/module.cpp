// Python bindings. They take raw addresses, so that one build serves every version of torch.
// ddpwatch/_native.pyi documents them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cpu/threads.h"
#include "python.h"
#ifdef DDPWATCH_CUDA_ARCHITECTURES
#include "cuda/launch.h"
#endif

namespace ddpwatch {
namespace {

using Table = std::vector<uint64_t>;

using PackedStrides = std::vector<std::string>;

Table table_of(py::handle array) {
  const py::buffer_info info = array.cast<py::buffer>().request();
  if (info.itemsize != sizeof(uint64_t))
    throw std::invalid_argument("the table needs 64-bit items");
  const auto* const first = static_cast<const uint64_t*>(info.ptr);
  return {first, first + info.size};
}

std::vector<Span> parse_spans(const Table& table, const Table& rows, const PackedStrides& strides) {
  if (table.size() % 4) throw std::invalid_argument("the table needs four numbers for each span");
  if (!rows.empty() && 2 * rows.size() != table.size()) {
    throw std::invalid_argument("the rows need two numbers for each span");
  }
  std::vector<Span> spans;
  spans.reserve(table.size() / 4);
  for (size_t i = 0; i < table.size(); i += 4) {
    const uint64_t address = table[i], nbytes = table[i + 1];
    const uint64_t offset = table[i + 2], format = table[i + 3] & ~kChecksumRequest;
    if (nbytes && !address) throw std::invalid_argument("a span's address is null");
    const uint64_t row_bytes = rows.empty() ? 0 : rows[i / 2];
    const uint64_t pitch = rows.empty() ? 0 : rows[i / 2 + 1];
    if (rows.empty() && offset % kSpanAlignment) {
      throw std::invalid_argument("a span's offset is not aligned");
    }
    if (!rows.empty() && (!row_bytes || row_bytes > kLongestRow || nbytes % row_bytes)) {
      throw std::invalid_argument("a span's rows are too long, or do not fill it");
    }
    if (format >= kFormatCount) throw std::invalid_argument("a span's format is unknown");
    spans.push_back({reinterpret_cast<const uint8_t*>(address), nbytes, offset, Format(format),
                     (table[i + 3] & kChecksumRequest) != 0, row_bytes, pitch});
  }
  if (!strides.empty() && strides.size() != spans.size()) {
    throw std::invalid_argument("either every span has strides, or none");
  }
  for (size_t i = 0; i < strides.size(); ++i) {
    strides[i].copy(reinterpret_cast<char*>(&spans[i].strides), sizeof(Strides));
  }
  return spans;
}

py::dict cpu_kernels() {
  py::dict usable;
  for (const cpu::Kernel& kernel : cpu::kernels()) usable[kernel.name] = kernel.usable;
  return usable;
}

py::bytes cpu_read(const std::string& name, py::handle table, unsigned threads, const Table& rows,
                   const PackedStrides& strides) {
  cpu::ReadSpan read = nullptr;
  for (const cpu::Kernel& kernel : cpu::kernels()) {
    if (kernel.usable && name == kernel.name) read = kernel.read;
  }
  if (!read) throw std::invalid_argument("this processor has no kernel named " + name);
  const std::vector<Span> spans = parse_spans(table_of(table), rows, strides);
  // Not yet a bytes object: a thread that Python ends would let go of it without the GIL.
  std::vector<Sums> results(spans.size());
  without_gil([&] { cpu::read_spans(read, spans, results.data(), threads); });
  return {reinterpret_cast<const char*>(results.data()), results.size() * sizeof(Sums)};
}

py::tuple combine(size_t count, const std::vector<std::pair<Table, py::bytes>>& parts) {
  if (count > PY_SSIZE_T_MAX / sizeof(Sums)) throw std::length_error("too many records");
  // Adding up inside the bytes that are returned saves a copy of every record.
  static_assert(offsetof(PyBytesObject, ob_sval) % alignof(Sums) == 0);
  const py::bytes packed(nullptr, count * sizeof(Sums));
  Sums* const totals = reinterpret_cast<Sums*>(PyBytes_AS_STRING(packed.ptr()));
  std::uninitialized_value_construct_n(totals, count);

  for (const auto& [positions, records] : parts) {
    const std::string_view bytes = records;
    if (bytes.size() != positions.size() * sizeof(Sums)) {
      throw std::invalid_argument("a part needs one record for each position");
    }
    for (size_t i = 0; i < positions.size(); ++i) {
      if (positions[i] >= count) throw std::invalid_argument("a position is out of range");
      Sums part;
      memcpy(&part, bytes.data() + i * sizeof(Sums), sizeof(Sums));
      merge(totals[positions[i]], part);
    }
  }
  Table hashes(count), non_finite;
  for (size_t i = 0; i < count; ++i) {
    hashes[i] = final_hash(totals[i]);
    if (totals[i].flags & kNonFinite) non_finite.push_back(i);
  }
  const py::bytes words(reinterpret_cast<const char*>(hashes.data()), count * sizeof(uint64_t));
  return py::make_tuple(packed, words, non_finite);
}

// The acquiring load keeps a weakly ordered processor from reading the results before the flag.
bool flag_is_set(uintptr_t address) {
  return __atomic_load_n(reinterpret_cast<const uint8_t*>(address), __ATOMIC_ACQUIRE) != 0;
}

void bind_cuda(py::module_& module) {
#ifdef DDPWATCH_CUDA_ARCHITECTURES
  module.attr("CUDA_BUILD") =
      "CUDA " + cuda::toolkit_version() + " for " DDPWATCH_CUDA_ARCHITECTURES;
  module.def("cuda_buffer_bytes", [](size_t count) { return cuda::Layout(count).end; });
  module.def("cuda_results_offset", [](size_t count) { return cuda::Layout(count).results; });
  module.def(
      "cuda_launch",
      [](py::handle table, int device, uintptr_t stream, uintptr_t pinned, uintptr_t scratch,
         const Table& rows, const PackedStrides& strides) {
        const std::vector<Span> spans = parse_spans(table_of(table), rows, strides);
        // A launch blocks while the driver's queue is full: for good, behind a collective that
        // hangs.
        without_gil([&] {
          cuda::launch(spans, device, reinterpret_cast<void*>(stream),
                       reinterpret_cast<uint8_t*>(pinned), reinterpret_cast<uint8_t*>(scratch));
        });
      },
      py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg("rows") = Table(),
      py::arg("strides") = PackedStrides());
#else
  module.attr("CUDA_BUILD") = py::none();
#endif
}

}  // namespace
}  // namespace ddpwatch

PYBIND11_MODULE(_native, module) {
  namespace py = pybind11;
  module.attr("SPAN_ALIGNMENT") = ddpwatch::kSpanAlignment;
  module.attr("LONGEST_ROW") = ddpwatch::kLongestRow;
  module.attr("CHECKSUM_REQUEST") = ddpwatch::kChecksumRequest;
  module.def("cpu_kernels", ddpwatch::cpu_kernels);
  module.def("cpu_read", ddpwatch::cpu_read, py::arg(), py::arg(), py::arg(),
             py::arg("rows") = ddpwatch::Table(), py::arg("strides") = ddpwatch::PackedStrides());
  module.def("combine", ddpwatch::combine);
  module.def("flag_is_set", ddpwatch::flag_is_set);
  ddpwatch::bind_tensors(module);
  ddpwatch::bind_step_history(module);
  ddpwatch::bind_cuda(module);
}
