"""Tasks: what a model's outputs are for, and how to recognise, decode, score and draw them."""
