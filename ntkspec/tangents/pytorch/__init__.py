"""How PyTorch finds a Jacobian's products and rows: from graphs."""
