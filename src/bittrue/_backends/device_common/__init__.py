"""What the back ends that write TFLite or C share."""
