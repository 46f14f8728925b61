# The Triton back end on the oldest supported Triton and on the newest.
source .ci/lanes/common.sh
for wanted in triton==3.6.0 triton; do
  pip install -q --upgrade --no-deps --target "$LANE/$wanted" "$wanted"
  PYTHONPATH="$LANE/$wanted" python -m pytest -q -n "$JOBS" -m "not slow" -k triton python_tests
done
