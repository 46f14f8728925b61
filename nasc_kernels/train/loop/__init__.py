"""Training: runs, the batches that feed them, processes and checkpoints."""
