"""What a script imports only when a flag or an old name asks for it.

tabulm_*.py    second models built on TabuLM: question answering and --fill
released_*.py  released names that the scripts no longer use; each still imports from its script

The wheel installs this folder as `trainkit.extras`, so imports within it are relative.
"""
