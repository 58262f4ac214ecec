"""PyTorch's side of `Network` and `Linearisation`. It is imported only once torch has been."""
