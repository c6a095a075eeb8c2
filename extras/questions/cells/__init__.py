"""The cell head. features.py describes the cells, network.py scores them, and derivations.py gives the answer."""
