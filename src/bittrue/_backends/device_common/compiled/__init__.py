"""Compile the written C and run it: on the host, or on an emulated Cortex-M."""
