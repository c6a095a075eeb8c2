"""The benchmarks of train_voxcpm.py."""
