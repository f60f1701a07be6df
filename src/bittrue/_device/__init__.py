"""From a graph to the integer program of a phone or microcontroller."""
