"""The family of the case files: up to four calls, with the options of `options.py` around them."""
