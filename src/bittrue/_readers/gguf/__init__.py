"""Read a float GGUF file of a language model."""
