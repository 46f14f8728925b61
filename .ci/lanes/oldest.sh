# The oldest Python, torch and PyG that pyproject.toml admits. They come from conda-forge, which
# also has pyg-lib and torch-sparse for the tests of NeighborLoader and SparseTensor.
source .ci/lanes/common.sh
[ -d "$LANE/env" ] || micromamba create -q -y -p "$LANE/env" -c conda-forge \
  python=3.11 'pytorch=2.7.*=cpu*' pyg-lib pytorch_sparse pip
export CONDA_PREFIX="$LANE/env"  # This build of torch.compile looks there for headers.
export TORCHINDUCTOR_VEC_ISA_OK=0  # It cannot link the vector functions.
enter_copy
"$LANE/env/bin/python" -m pip install -q torch_geometric==2.7.0 \
  pytest pytest-xdist hypothesis matplotlib optuna -e .
"$LANE/env/bin/python" -m nasc_kernels
"$LANE/env/bin/python" -m pytest -q -n "$JOBS" --dist worksteal -m "not slow" -k "not triton" \
  python_tests/{ops,capture,edges,nn,models,train,test_graph.py,fusion}
