"""The integer program: its tensors, lowering, memory plan and bit-exact executor."""
