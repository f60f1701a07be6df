"""TFLite Micro, and C with the same bits."""
