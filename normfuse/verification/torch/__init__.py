"""Running PyTorch models, whole and node by node."""
