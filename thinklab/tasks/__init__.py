"""Problems, the benchmarks and files that they come from, and the graders."""
