# A git URL, a wheel and an sdist each install into a clean environment and work from outside the
# checkout. Without a compiler the install succeeds too, on the slow path. With QUICK=1 the kernels
# are compiled once, for the git URL and one instruction set, and the wheel is the one that pip made.
source .ci/lanes/common.sh
repository="$PWD"
unset PYTHONDONTWRITEBYTECODE  # Or every command would compile torch's source again.
[ -z "${QUICK:-}" ] || export NASC_BUILD_UP_TO=baseline
url="git+file://$repository@$(git rev-parse HEAD)"

# One new environment holds the dependencies; each install starts from it without our package.
rm -rf "$LANE"/{env,cache}
python -m venv "$LANE/env"
bin="$LANE/env/bin"
"$bin/pip" install -q --no-compile "$TORCH"
cd "$(mktemp -d)"

works() {
  echo "== $1"
  "$bin/pip" install -q --no-compile --cache-dir "$LANE/cache" "$1"
  "$bin/python" -m nasc_kernels | grep "cpu back end *ready"
  ls "$LANE"/env/lib/*/site-packages/nasc_kernels/{py.typed,backends/triton/tiles.json,train/config/searched.json}
  "$bin/nasc-bench" --dataset 500x8 --against pyg csr --budget 0.01 | grep NASCConv
  tables=(--nodes "$repository/examples/churn/people.csv" --links "$repository/examples/churn/friends.csv")
  "$bin/nasc-train" "${tables[@]}" --label churned --checkpoint model.pt --resume --quiet
  "$bin/nasc-predict" model.pt "${tables[@]}" --out predictions.csv
  "$bin/pip" uninstall -q -y nasc_kernels
}

works "$url"
works "$(find "$LANE/cache" -name 'nasc_kernels-*.whl')"
[ -z "${QUICK:-}" ] || exit 0

(cd "$repository" && enter_copy && python -m build --outdir dist .)
dist="$LANE/source/dist"
works "$dist"/*.whl
works "$dist"/*.tar.gz

echo "== without a compiler"
CXX=/no/compiler "$bin/pip" install -q --no-cache-dir "$dist"/*.tar.gz
"$bin/nasc-train" --epochs 3 --runs 1 >/dev/null 2>warnings.txt
[ "$(grep -c 'on its slow path' warnings.txt)" = 1 ]
echo "every install works"
