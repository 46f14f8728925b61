# The kernels that a processor without AVX2 gets. With qemu, also on such a processor.
source .ci/lanes/common.sh
NASC_INSTRUCTION_SET=baseline python -m pytest -q -n "$JOBS" "${KERNEL_TESTS[@]}"
if [ "$(uname -m)" = x86_64 ] && command -v qemu-x86_64 >/dev/null; then
  qemu-x86_64 -cpu Nehalem "$(command -v python)" -c '
import torch, nasc_kernels as nk
from nasc_kernels.backends import cpu
assert cpu.INSTRUCTION_SET == "baseline"
x, index = torch.randn(9, 20, requires_grad=True), torch.randint(9, (2, 40))
with nk.use_backend("cpu"):
    nk.nn.GATv2Conv(20, 5, 2)(nk.nn.NASCConv(20)(x, index), index).sum().backward()
print("ran without AVX")'
fi
