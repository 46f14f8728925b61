"""`python -m bench.gpu`: everything that needs a GPU, in stages that each have a time limit."""
