"""The benchmarks of train_riemann.py."""
