"""The verdict and its estimate of the loss, beside the loss against real labels."""
