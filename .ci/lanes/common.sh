# Sourced by the lanes, which `make test-NAME` runs from the repository's root.
set -euo pipefail
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
[ -n "${QUICK:-}" ] || export NASC_THOROUGHNESS="${NASC_THOROUGHNESS:-1}"
LANE="$PWD/build/lanes/$(basename "$0" .sh)"
mkdir -p "$LANE"

# The tests that reach every C++ kernel, without the ones that only exercise torch.
KERNEL_CHOICE="not (triton or reference] or opcheck or compiled or out_of_memory)"
KERNEL_TESTS=(
  python_tests/backends/cpu python_tests/ops python_tests/nn/test_faults.py
  python_tests/nn/test_nasc_conv.py -m "not slow" -k "$KERNEL_CHOICE"
)

# Copies the source, without build products, into the lane's folder and goes there.
enter_copy() {
  rm -rf "$LANE/source"
  mkdir "$LANE/source"
  git ls-files -z --cached --others --exclude-standard | tar -c --null -T - | tar -x -C "$LANE/source"
  cd "$LANE/source"
}

build_in_place() {
  python setup.py -q build_ext --inplace
  ls nasc_kernels/_C.*
}
