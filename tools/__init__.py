"""The command line, file readers, the demo and the benchmarks."""
