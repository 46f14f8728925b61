// The passes of epilogue.h, each on its own. A thread owns runs of rows.
#include "epilogue.h"

#include "sweep.h"

namespace nasc::NASC_ISA {
namespace {

template <template <class> class Kernel, class Args>
void dispatch(const Args& a, const Array& features, int threads, Array total = {}) {
  with_wide(features, [&](auto zero) {
    using T = decltype(zero);
    sweep_dense<T, Kernel<T>>(a, features.size / a.width, Layout<T>(a.width), threads, total);
  });
}

}  // namespace

void epilogue(const EpilogueArgs& a, int threads) { dispatch<Epilogue>(a, a.y, threads); }

void epilogue_backward(const EpilogueBackwardArgs& a, int threads) {
  dispatch<EpilogueBackward>(a, a.grad_out, threads);
}

void gate_backward(const GateBackwardArgs& a, int threads) {
  dispatch<GateBackward>(a, a.grad_skip, threads, a.gate.data ? a.to_gate : Array{});
}

}  // namespace nasc::NASC_ISA
