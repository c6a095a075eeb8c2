"""The benchmarks of train_chargclm.py."""
