#!/usr/bin/env bash
# Measure everything that the docs show, on an idle machine, and regenerate their tables.
#
#   bench/refresh.sh MACHINE DATA_ROOT [PART...]
#
# MACHINE names the folder under bench/results. DATA_ROOT holds the real data sets, or receives
# them. DEVICE=cuda measures a GPU. A part that fails keeps its old result, and the others go on.
set -u
all=(layers any-layer wrapped coverage small edges edge-kernels sweep models overhead scaling capacity mesh)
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
        layers) words=(layers --dataset Cora tolokers arxiv-like --root "$root" --budget 1.5) ;;
        any-layer) words=(layers --layers GINConv GraphConv APPNP TransformerConv SAGEConv-max GINEConv
            --dataset tolokers arxiv-like --root "$root" --budget 1.5) ;;
        wrapped) words=(layers --layers WithNASC WithNASC-own GATv2-residual --dataset tolokers
            --root "$root" --against pyg --budget 3) ;;
        coverage) words=(coverage --budget 0.3) ;;
        small) words=(small) ;;
        edges) words=(edges --cases networks --budget 1) ;;
        edge-kernels) words=(edges --cases kernels --against compiled --budget 1) ;;
        sweep) words=(layers --plot "$out") ;;
        models) words=(models --dataset Cora CiteSeer chameleon cornell texas wisconsin --root "$root") ;;
        overhead) words=(overhead --scale 1 --rounds 7) ;;
        scaling) words=(scaling --dataset tolokers --root "$root" --budget 1) ;;
        capacity) words=(scaling --parts capacity) ;;
        mesh) words=(scaling --parts mesh) ;;
        *) echo "there is no part '$part'; the parts are ${all[*]}" >&2; exit 2 ;;
    esac
    SECONDS=0
    python -m nasc_kernels.bench "${words[@]}" ${DEVICE:+--device "$DEVICE"} --json "$out/$part.json" || status=1
    echo "$part took $SECONDS s" >&2
done
python "$here/update_docs.py" && exit $status
