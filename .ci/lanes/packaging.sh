# A git URL, a wheel and an sdist each install into a clean environment and work from outside the
# checkout. Without a compiler the install succeeds too, on the slow path. With QUICK=1 the kernels
# are compiled once, unoptimised, for the git URL, and the wheel is the one that pip made of that.
source .ci/lanes/common.sh
repository="$PWD"
url="git+file://$repository@$(git rev-parse HEAD)"

# One new environment holds the dependencies; each install starts from it without our package.
rm -rf "$LANE"/{env,cache}
bin="$LANE/env/bin"
pip=("$bin/python" -m pip)
if [ -n "${QUICK:-}" ]; then
  export NASC_BUILD_UP_TO=baseline CXXFLAGS=-O0
  python -m venv --without-pip "$LANE/env"
  python .ci/lanes/link_requirements.py "$LANE"/env/lib/*/site-packages
else
  python -m venv "$LANE/env"
  "${pip[@]}" install -q --no-compile "$TORCH"
fi
cd "$(mktemp -d)"

installs() {
  echo "== $1"
  "${pip[@]}" install -q --no-compile --cache-dir "$LANE/cache" "$1"
  ls "$LANE"/env/lib/*/site-packages/nasc_kernels/{_C.*,py.typed,backends/triton/tiles.json,train/config/searched.json}
}

works() {
  installs "$1"
  "$bin/python" -m nasc_kernels | grep "cpu back end *ready"
  awk '/^```/ { is_code = $0 == "```python"; next } is_code' "$repository/README.md" >readme.py
  "$bin/python" readme.py
  "$bin/nasc-bench" --dataset 500x8 --against pyg csr --budget 0.01 | grep NASCConv
  tables=(--nodes "$repository/examples/churn/people.csv" --links "$repository/examples/churn/friends.csv")
  "$bin/nasc-train" "${tables[@]}" --label churned --epochs 5 --checkpoint model.pt --resume --quiet
  "$bin/nasc-predict" model.pt "${tables[@]}" --out predictions.csv
  "${pip[@]}" uninstall -q -y nasc_kernels
}

if [ -n "${QUICK:-}" ]; then
  installs "$url"
  "${pip[@]}" uninstall -q -y nasc_kernels
else
  works "$url"
fi
works "$(find "$LANE/cache" -name 'nasc_kernels-*.whl')"
[ -z "${QUICK:-}" ] || exit 0

(cd "$repository" && enter_copy && python -m build --outdir dist .)
dist="$LANE/source/dist"
works "$dist"/*.whl
works "$dist"/*.tar.gz

echo "== without a compiler"
CXX=/no/compiler "${pip[@]}" install -q --no-cache-dir "$dist"/*.tar.gz
"$bin/nasc-train" --epochs 3 --runs 1 >/dev/null 2>warnings.txt
[ "$(grep -c 'on its slow path' warnings.txt)" = 1 ]
echo "every install works"
