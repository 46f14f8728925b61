"""The `nasc-bench` command. It exports no names; docs/benchmarks.md gives the method."""
