# The Triton back end on the Tritons that the supported versions of torch bring.
source .ci/lanes/common.sh
for wanted in triton==3.3.1 triton==3.4.0 triton==3.5.1 triton==3.6.0 triton; do
  pip install -q --upgrade --no-deps --target "$LANE/$wanted" "$wanted"
  case $wanted in
    *3.3.*) tests=(python_tests/backends/test_selection.py -k too_old) ;;
    # Their interpreters fail with today's NumPy, but a GPU needs only the compiler.
    # For AMD's GPUs, 3.4 also needs ROCm's linker.
    *3.4.*) tests=(python_tests/backends/triton/test_compilation.py -k "every_kernel and sm_") ;;
    *3.5.*) tests=(python_tests/backends/triton/test_compilation.py -k every_kernel) ;;
    *) tests=(python_tests -k triton) ;;
  esac
  PYTHONPATH="$LANE/$wanted" python -m pytest -q -n "$JOBS" -m "not slow" "${tests[@]}"
done
