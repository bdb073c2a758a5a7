"""The two flow networks, and the training loop that every PyTorch model uses."""
