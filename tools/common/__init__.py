"""What several jobs share: comparing tensors, watching layers and writing files."""
