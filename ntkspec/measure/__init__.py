"""What is measured on real runs: decay by degree, and steps to converge."""
