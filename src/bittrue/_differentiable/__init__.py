"""The graph in PyTorch, for gradients. Import it only after checking that PyTorch is installed."""
