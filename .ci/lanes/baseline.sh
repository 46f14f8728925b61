# The kernels that older processors get. With qemu, also on such processors.
source .ci/lanes/common.sh
for set in baseline avx2; do
  NASC_INSTRUCTION_SET=$set python -m pytest -q -n "$JOBS" "${KERNEL_TESTS[@]}"
done
if [ "$(uname -m)" = x86_64 ] && command -v qemu-x86_64 >/dev/null; then
  for pair in Nehalem:baseline Haswell:avx2; do
    model=${pair%:*}
    # An inherited setting for the real processor would crash NumPy's import on the emulated one.
    OPENBLAS_CORETYPE=$model qemu-x86_64 -cpu "$model" "$(command -v python)" -c '
import sys, torch, nasc_kernels as nk
from nasc_kernels.backends import cpu
assert cpu.INSTRUCTION_SET == sys.argv[1]
x, index = torch.randn(9, 20, requires_grad=True), torch.randint(9, (2, 40))
with nk.use_backend("cpu"):
    nk.nn.GATv2Conv(20, 5, 2)(nk.nn.NASCConv(20)(x, index), index).sum().backward()
print("ran on", sys.argv[1])' "${pair#*:}"
  done
fi
