// The Python module. It asks a tensor for its address and size through Python, so it includes no
// torch header. nasc_kernels/backends/cpu passes each argument struct field by field.
#include <pybind11/pybind11.h>

#include <cstdlib>
#include <string>
#include <type_traits>

#include "csr.h"
#include "dot_attention.h"
#include "filters.h"
#include "kernels.h"
#include "messages.h"
#include "outer.h"
#include "widths.h"

namespace py = pybind11;
using namespace nasc;

namespace {

PyObject *float64, *bfloat16, *float16;  // torch's dtypes, which are never freed.

// A Python string, interned once.
#define NASC_NAME(name)                                      \
  [] {                                                       \
    static PyObject* key = PyUnicode_InternFromString(name); \
    return key;                                              \
  }()

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// `owner.name` and `owner.name()`.
#define NASC_ATTR(owner, name) checked(PyObject_GetAttr(owner.ptr(), NASC_NAME(name)))
#define NASC_CALL(owner, name) checked(PyObject_CallMethodNoArgs(owner.ptr(), NASC_NAME(name)))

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
  if constexpr (std::is_arithmetic_v<T>) {
    return value.cast<T>();
  } else if (value.is_none()) {
    return T{};
  } else if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(NASC_CALL(value, "data_ptr").template cast<std::uintptr_t>());
  } else if constexpr (std::is_same_v<T, Array>) {
    const PyObject* dtype = NASC_ATTR(value, "dtype").ptr();
    const Dtype narrow = dtype == bfloat16  ? Dtype::bf16
                         : dtype == float16 ? Dtype::f16
                                            : Dtype::f32;
    return {*this, dtype == float64 ? Dtype::f64 : narrow, Field{NASC_CALL(value, "numel")}};
  } else if constexpr (std::is_same_v<T, Csr>) {
    const py::object rowptr = NASC_ATTR(value, "rowptr");
    return {Field{rowptr}, Field{NASC_ATTR(value, "col")}, Field{NASC_ATTR(value, "ids")},
            NASC_CALL(rowptr, "numel").template cast<Index>() - 1};
  } else if constexpr (std::is_same_v<T, Dropout>) {
    const std::uint64_t* seed = Field{NASC_ATTR(value, "seed")};
    return {true, *seed, Field{NASC_ATTR(value, "threshold")}, Field{NASC_ATTR(value, "scale")}};
  } else {
    return from_tuple<T>(value.cast<py::tuple>());
  }
}

template <class Args>
using Kernel = void (*)(const Args&, int);

template <class Args, class Choose>
void def_chosen(py::module_& module, const char* name, Choose choose) {
  module.def(name, [choose](int threads, const py::args& fields) {
    const Args args = from_tuple<Args>(fields);
    py::gil_scoped_release release;
    choose(args)(args, threads);
  });
}

template <class Args>
void def(py::module_& module, const char* name, Kernel<Args> kernel) {
  def_chosen<Args>(module, name, [=](const Args&) { return kernel; });
}

template <class Args>
void def(py::module_& module, const char* name, Kernel<Args> narrow, Kernel<Args> wide) {
  def_chosen<Args>(module, name, [=](const Args& a) { return suits_16_lanes(a) ? wide : narrow; });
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

#define NASC_BIND_KERNEL(name, Args, narrow, wide) def(module, #name, narrow::name, wide::name);
#define NASC_BIND(narrow, wide)                              \
  NASC_KERNELS(NASC_BIND_KERNEL, narrow, wide)               \
  NASC_DOT_ATTENTION_KERNELS(NASC_BIND_KERNEL, narrow, wide) \
  NASC_FILTER_KERNELS(NASC_BIND_KERNEL, narrow, wide)        \
  NASC_MESSAGE_KERNELS(NASC_BIND_KERNEL, narrow, wide)       \
  NASC_OUTER_KERNELS(NASC_BIND_KERNEL, narrow, wide)         \
  module.attr("INSTRUCTION_SET") = #wide;                    \
  module.attr("VECTOR_BYTES") = narrow::vector_bytes()

PYBIND11_MODULE(_C, module) {
  module.attr("INTERFACE") = NASC_INTERFACE;
#ifdef _OPENMP
  module.attr("THREADED") = true;
#else
  module.attr("THREADED") = false;
#endif
  module.def("set_dtypes", [](py::handle f64, py::handle bf16, py::handle f16) {
    float64 = f64.ptr(), bfloat16 = bf16.ptr(), float16 = f16.ptr();
  });
  module.def("survey", [](int threads, const py::args& fields) {
    const SurveyArgs args = from_tuple<SurveyArgs>(fields);
    Survey found;
    {
      py::gil_scoped_release release;
      found = survey(args, threads);
    }
    const auto pair = [](auto* sides) { return py::make_tuple(sides[0], sides[1]); };
    return py::make_tuple(pair(found.lowest), pair(found.highest), found.loops,
                          pair(found.is_sorted));
  });
  def(module, "sort_edges", sort_edges);
  def(module, "edge_values", edge_values);
  def(module, "same_bytes", same_bytes);
  def(module, "same_indices", same_indices);
  module.attr("PRODUCT_IS_FASTER") = false;
#ifdef NASC_WITH_AVX2
  const char* setting = std::getenv("NASC_INSTRUCTION_SET");
  const std::string highest = setting ? setting : "";
  if (highest != "baseline" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    // Elsewhere torch's library is tuned for the CPU.
    module.attr("PRODUCT_IS_FASTER") = bool(__builtin_cpu_is("amd"));
#ifdef NASC_WITH_AVX512
    if (highest != "avx2" && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq")) {
      NASC_BIND(avx2, avx512);
      return;
    }
#endif
    NASC_BIND(avx2, avx2);
    return;
  }
#endif
  NASC_BIND(baseline, baseline);
}
