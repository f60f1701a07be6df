"""Error against the float model: during the steps, tensor by tensor, and of the written file."""
