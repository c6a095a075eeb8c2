"""--preset laptop beside nanoGPT's CPU recipe, at one size, with one tokenizer, on one novel. Run nothing else.

./run benchmarks/one.py riemann/nanogpt NOVEL [ROUNDS]
"""
