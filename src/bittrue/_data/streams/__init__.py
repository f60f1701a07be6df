"""The state of streaming models, and the cache of decoders."""
