"""Training of the learned depth methods. Only this package needs PyTorch."""
