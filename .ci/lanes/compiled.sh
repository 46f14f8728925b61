# The Triton kernels as a GPU would get them: compiled with the shipped tiles, then run by the PTX
# simulator `ptxsim`, if $PTXSIM holds it. With QUICK=1, a selection that launches every kernel.
source .ci/lanes/common.sh
PTXSIM="${PTXSIM:-../shared/tools/ptxsim}"
if [ ! -d "$PTXSIM" ]; then
  echo "There is no $PTXSIM, so the compiled Triton kernels are not run."
  exit 0
fi
tests=(python_tests -k triton --ignore python_tests/backends/triton/test_compilation.py)
[ -z "${QUICK:-}" ] || tests=(python_tests/backends/triton/test_{compiled,sample}.py)
PYTHONPATH="$(dirname "$PTXSIM")" TRITON_INTERPRET=0 PYTHONDONTWRITEBYTECODE=1 \
  python -m pytest -q -p ptxsim -n "$JOBS" --dist worksteal -m "not slow${QUICK:+ and not thorough}" "${tests[@]}"
