"""`python -m bench.gpu --out DIR`: everything that needs a GPU, in one timed run."""
