"""Use the optimized kernels of `kernels/` where they give the same bits as the general loops."""
