"""The benchmark commands, each beside its tables."""
