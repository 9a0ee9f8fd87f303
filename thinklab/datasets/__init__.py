"""Problems, the named benchmarks, and readers for users' own data."""
