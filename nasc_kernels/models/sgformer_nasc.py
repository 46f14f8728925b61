"""SGFormer with a NASC stack as its local branch: Eq. 8 of the NASC paper."""

from __future__ import annotations

from typing import Any

import torch

from nasc_kernels.models.nasc import NASC
from nasc_kernels.models.parts import Step
from nasc_kernels.models.sgformer import GlobalAttention, SGFormer
from nasc_kernels.models.stack import Stack


class SGFormerNASC(SGFormer):
    """`SGFormer`, with its arguments. The local branch is a `NASC`, which takes `**local`."""

    def _make_local(self, inputs: int, width: int, layers: int, options: dict[str, Any]) -> Stack:
        projection = width if options.get("dense") else None  # A dense stack ends wider.
        return NASC(inputs, width, layers, projection, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "steps"):
            return
        # A pickle of format version 1, which holds PyG's attention.
        self.global_residual, self.pool = 0.5, None
        steps = (Step("relu", None, self.global_dropout) for _ in self.norms)
        self.steps = torch.nn.ModuleList(steps).train(self.training)
        for attention in self.attentions:
            attention.__class__ = GlobalAttention
            vars(attention)["scaling"] = "row"
