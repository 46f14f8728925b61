# Cross-compiles for 64-bit Arm and runs the kernels' tests under qemu. For Debian 12, as root.
source .ci/lanes/common.sh
apt-get update -qq
apt-get install -y -qq g++-aarch64-linux-gnu qemu-user debootstrap
root="$LANE/root"
if [ ! -d "$root/site" ]; then
  # An Arm Python, unpacked but never configured, and Arm wheels beside it.
  debootstrap --arch=arm64 --foreign --variant=minbase \
    --include=python3,libpython3-dev,libgomp1 bookworm "$root" >/dev/null
  for package in "$root"/var/cache/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$root"
  done
  pip install -q --target "$root/site" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --no-deps torch==2.9.1
  pip install -q --target "$root/site" --only-binary :all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    torch_geometric tabulate pytest hypothesis sympy networkx filelock typing_extensions
fi
enter_copy
CXX=aarch64-linux-gnu-g++ NASC_MACHINE=aarch64 \
  CXXFLAGS="-I$root/usr/include/python3.11 -idirafter $root/usr/include" build_in_place
mv nasc_kernels/_C.* nasc_kernels/_C.so
PYTHONPATH="$root/site" qemu-aarch64 -cpu cortex-a72 -L "$root" "$root/usr/bin/python3.11" \
  -m pytest -q python_tests/backends/cpu python_tests/ops/test_{attention,epilogue,nasc_propagate,spmm}.py \
  python_tests/ops/test_{dot_attention,general_messages,outer,second_derivatives}.py \
  -k "$KERNEL_CHOICE"
