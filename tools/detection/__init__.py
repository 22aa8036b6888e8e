"""Object detection: decoding a model's output, drawing the detections and scoring them."""
