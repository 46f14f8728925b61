# The C++ kernels under AddressSanitizer and UBSan, on each instruction set that the CPU has.
# With QUICK=1, on the widest only, and on fewer cases.
source .ci/lanes/common.sh
widest="$(python -c 'from nasc_kernels.backends import cpu; print(cpu.INSTRUCTION_SET)')"
export NASC_BUILD_UP_TO="$widest"
flags=(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
export ASAN_OPTIONS=detect_leaks=0
if [ -n "${QUICK:-}" ]; then
  # Checks compile faster as calls. A null pointer crashes anyway, and ASan knows objects' sizes.
  flags+=(-Og --param asan-instrumentation-with-call-threshold=0 -fno-sanitize=null,object-size)
  ASAN_OPTIONS+=:malloc_context_size=0:quarantine_size_mb=32
  repeats="windows_of or bounded_in_bytes or gradgradcheck or by_differences"
  repeats+=" or change_no_bit or same_on_any_threads or offsets_and_scales"
  repeats+=" or (thorough and not any_arguments)"
  KERNEL_TESTS+=(-k "$KERNEL_CHOICE and not ($repeats)")
  [ "$widest" = baseline ] || export NASC_FLAGS_BASELINE="-O0 -fno-sanitize=all"
fi
enter_copy
CXX=g++ CXXFLAGS="${flags[*]}" build_in_place
runtimes="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
for set in baseline avx2 avx512; do
  [ -z "${QUICK:-}" ] || [ $set = "$widest" ] || continue
  NASC_INSTRUCTION_SET=$set LD_PRELOAD="$runtimes" \
    python -m pytest -q -n "$JOBS" --capture=sys "${KERNEL_TESTS[@]}"
  [ $set != "$widest" ] || break
done
