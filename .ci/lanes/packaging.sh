# A wheel, an sdist and a git URL each install into a clean environment and work from outside the
# checkout. Without a compiler the install succeeds too, on the slow path.
source .ci/lanes/common.sh
repository="$PWD"
enter_copy
python -m build --outdir dist .
dist="$PWD/dist"

# One new environment holds the dependencies; each install starts from it without our package.
rm -rf "$LANE/env"
python -m venv "$LANE/env"
bin="$LANE/env/bin"
"$bin/pip" install -q "$TORCH"
cd "$(mktemp -d)"
for origin in "$dist"/*.whl "$dist"/*.tar.gz "git+file://$repository"; do
  echo "== $origin"
  "$bin/pip" install -q --no-cache-dir "$origin"
  "$bin/python" -m nasc_kernels | grep "cpu back end *ready"
  ls "$LANE"/env/lib/*/site-packages/nasc_kernels/{py.typed,backends/triton/tiles.json}
  "$bin/nasc-bench" --quick >/dev/null
  "$bin/nasc-train" >/dev/null
  "$bin/pip" uninstall -q -y nasc_kernels
done

echo "== without a compiler"
CXX=/no/compiler "$bin/pip" install -q --no-cache-dir "$dist"/*.tar.gz
"$bin/nasc-train" --epochs 3 --runs 1 >/dev/null 2>warnings.txt
[ "$(grep -c 'on its slow path' warnings.txt)" = 1 ]
echo "every install works"
