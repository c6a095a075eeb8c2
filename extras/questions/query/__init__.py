"""The query head. links.py ties words to columns, network.py parses the question, and queries.py runs the result."""
