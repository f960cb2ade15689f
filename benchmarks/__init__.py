"""Times the ops against the memory floor and other libraries: `python -m benchmarks --help`."""
