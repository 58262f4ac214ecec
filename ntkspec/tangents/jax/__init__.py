"""How JAX finds a Jacobian's products and rows: from traces."""
