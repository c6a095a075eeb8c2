"""What a script imports only when a flag or a file asks for it, through `common.extra`. Nothing here imports a script.

formats/         readers of rare formats: a path in, plain rows or cues out
asr.py           VoxCPM's --asr, which transcribes recordings
fill.py          TabuLM's --fill, which fills a table's empty cells
questions/       TabuLM's question answering, with a folder for each head
compare_runs.py  a program that compares run folders

The wheel installs this folder as `trainkit.extras`, so imports within it are relative.
"""
