# The C++ kernels under AddressSanitizer and UBSan, on each instruction set that the CPU has.
source .ci/lanes/common.sh
enter_copy
CXX=g++ CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" build_in_place
runtimes="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
for set in avx512 avx2 baseline; do
  NASC_INSTRUCTION_SET=$set LD_PRELOAD="$runtimes" ASAN_OPTIONS=detect_leaks=0 \
    python -m pytest -q -n "$JOBS" --capture=sys "${KERNEL_TESTS[@]}"
done
