"""The benchmarks of train_tabulm.py."""
