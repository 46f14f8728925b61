#!/usr/bin/env bash
# Measure everything that the docs show, on an idle machine, and regenerate their tables.
#
#   bench/refresh.sh MACHINE DATA_ROOT [PART...]
#
# MACHINE names the folder under bench/results. DATA_ROOT holds the real data sets, or receives
# them. DEVICE=cuda measures a GPU. A part that fails keeps its old result, and the others go on.
set -u
all=(edge-kernels any-layer coverage edges small layers sweep mesh wrapped models)
if (($# < 2)); then
    echo "usage: $0 MACHINE DATA_ROOT [PART...]; the parts are ${all[*]}" >&2
    exit 2
fi
here=$(dirname "$0")
out=$here/results/$1 root=$2
shift 2
(($#)) || set -- "${all[@]}"

status=0
for part; do
    case $part in
        edge-kernels) words=(edges --cases kernels --against compiled --budget 0.7) ;;
        any-layer) words=(layers --layers TransformerConv --dataset tolokers arxiv-like
            --root "$root" --budget 1) ;;
        coverage) words=(coverage --budget 0.15) ;;
        edges) words=(edges --cases mesh mesh-indexed equivariant edgeconv pna gated mesh-recompute
            schnet-recompute painn-recompute pointnet-recompute --budget 0.7) ;;
        small) words=(small --budget 0.25) ;;
        layers) words=(layers --layers GATv2Conv GATConv GCNConv SAGEConv NASCConv
            --dataset Cora tolokers arxiv-like --root "$root" --budget 0.7) ;;
        sweep) words=(layers --plot "$out" --budget 0.3) ;;
        mesh) words=(scaling --parts mesh) ;;
        wrapped) words=(layers --layers WithNASC WithNASC-own GATv2-residual --dataset tolokers
            --root "$root" --against pyg --budget 1) ;;
        models) words=(models --dataset Cora chameleon --root "$root") ;;
        *) echo "there is no part '$part'; the parts are ${all[*]}" >&2; exit 2 ;;
    esac
    SECONDS=0
    python -m nasc_kernels.bench "${words[@]}" ${DEVICE:+--device "$DEVICE"} --json "$out/$part.json" || status=1
    echo "$part took $SECONDS s" >&2
done
python "$here/update_docs.py" && exit $status
