"""The rewrite rules, with a file for each family. `passes.py` lists them."""
