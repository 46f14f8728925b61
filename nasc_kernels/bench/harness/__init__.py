"""How it is measured and reported."""
