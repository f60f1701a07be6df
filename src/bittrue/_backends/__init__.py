"""A folder for each target, with all that is known of its runtime. `registry.py` lists them."""
