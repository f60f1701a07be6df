"""Insert quantizers into a module so that it computes what the calibrated graph does."""
