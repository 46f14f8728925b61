// The Python module. It sees addresses and sizes only, so it includes no torch header.
// nasc_kernels/backends/cpu passes each argument struct as a tuple of its fields.
#include <pybind11/pybind11.h>

#include <cstdlib>
#include <string>
#include <type_traits>

#include "csr.h"
#include "kernels.h"

namespace py = pybind11;
using namespace nasc;

namespace {

// Converts to the type of whichever field it initialises.
struct Field {
  py::handle value;

  template <class T>
  operator T() const;
};

template <class T, class... Fields>
constexpr auto takes(int) -> decltype(T{Fields{}...}, true) {
  return true;
}
template <class T, class... Fields>
constexpr bool takes(...) {
  return false;
}

// Builds the aggregate T from a tuple that has exactly one item a field.
template <class T, class... Fields>
T from_tuple(const py::tuple& items, Fields... fields) {
  constexpr std::size_t count = sizeof...(Fields);
  if constexpr (takes<T, Fields..., Field>(0)) {
    return from_tuple<T>(items, fields..., Field{items[count].ptr()});
  } else {
    if (items.size() != count) throw py::value_error("too many fields for a kernel's argument");
    return T{fields...};
  }
}

template <class T>
Field::operator T() const {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(value.cast<std::uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(value.cast<int>());
  } else if constexpr (std::is_arithmetic_v<T>) {
    return value.cast<T>();
  } else {
    return value.is_none() ? T{} : from_tuple<T>(value.cast<py::tuple>());
  }
}

template <class Args>
void def(py::module_& module, const char* name, void (*kernel)(const Args&, int)) {
  module.def(name, [kernel](int threads, const py::args& fields) {
    const Args args = from_tuple<Args>(fields);
    py::gil_scoped_release release;
    kernel(args, threads);
  });
}

template <class A, class B>
void def(py::module_& module, const char* name, bool (*same)(const A*, const B*, Index, int)) {
  module.def(name, [same](int threads, py::handle a, py::handle b, Index count) {
    const A* first = Field{a};
    const B* second = Field{b};
    py::gil_scoped_release release;
    return same(first, second, count, threads);
  });
}

}  // namespace

#define NASC_BIND(isa)                                      \
  module.attr("INSTRUCTION_SET") = #isa;                    \
  def(module, "propagate", isa::propagate);                 \
  def(module, "propagate_mix", isa::propagate_mix);         \
  def(module, "edge_dot", isa::edge_dot);                   \
  def(module, "epilogue", isa::epilogue);                   \
  def(module, "epilogue_backward", isa::epilogue_backward); \
  def(module, "gate_backward", isa::gate_backward);         \
  def(module, "attention", isa::attention);                 \
  def(module, "attention_backward", isa::attention_backward)

PYBIND11_MODULE(_C, module) {
#ifdef _OPENMP
  module.attr("THREADED") = true;
#else
  module.attr("THREADED") = false;
#endif
  def(module, "build_csr", build_csr);
  def(module, "edge_values", edge_values);
  def(module, "same_bytes", same_bytes);
  def(module, "same_indices", same_indices);
#ifdef NASC_WITH_AVX2
  const char* wanted = std::getenv("NASC_INSTRUCTION_SET");
  if (!(wanted && std::string(wanted) == "baseline") && __builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma")) {
    NASC_BIND(avx2);
    return;
  }
#endif
  NASC_BIND(baseline);
}
