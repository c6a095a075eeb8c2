"""Question answering on TabuLM: --finetune-qa, --ask and --score-qa. The manual is docs/tabulm_questions.md.

Read protocols.py and head.py first, then tuning.py and answering.py, and then the head.py of one of these:

paper/  tunes TabuLM to point at a cell
cells/  points, counts, subtracts or adds, and learns from answers alone
query/  turns an English question into a query, and runs it
"""
