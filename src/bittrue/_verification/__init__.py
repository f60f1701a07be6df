"""Run the written file beside the float model, score both, and give the verdict."""
