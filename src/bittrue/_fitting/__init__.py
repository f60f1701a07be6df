"""From a graph to a quantization plan: calibration, ranges, weights, biases and budgets."""
