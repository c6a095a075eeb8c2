"""Readers of rare formats, one in each file: a path in, plain rows or cues out."""
