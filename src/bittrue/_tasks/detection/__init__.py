"""Object detection: recognise a detector's head, decode its boxes and score them."""
