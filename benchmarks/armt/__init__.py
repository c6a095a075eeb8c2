"""The benchmarks of train_armt.py."""
