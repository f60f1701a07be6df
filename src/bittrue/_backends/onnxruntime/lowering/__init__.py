"""Lower a plan to the QDQ patterns and contrib operators that ONNX Runtime runs fastest."""
