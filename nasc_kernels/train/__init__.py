"""The trainer behind `nasc-train`, and the parts of it that are of use in other programs."""

from nasc_kernels.train.data.datasets import load_dataset
from nasc_kernels.train.inference import infer_layerwise
from nasc_kernels.train.loop.checkpoint import load_model
from nasc_kernels.train.predict.predictions import Predictions
from nasc_kernels.train.predict.predictor import Predictor, load_predictor
from nasc_kernels.train.sampler import Blocks, NeighborSampler

__all__ = [
    "Blocks",
    "NeighborSampler",
    "Predictions",
    "Predictor",
    "infer_layerwise",
    "load_dataset",
    "load_model",
    "load_predictor",
]
