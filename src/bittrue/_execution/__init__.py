"""Run any graph, or a piece of one, on ONNX Runtime. Every measurement before the final one is made here."""
