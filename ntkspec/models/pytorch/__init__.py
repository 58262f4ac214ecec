"""PyTorch's modules. This is imported only once torch has been."""
