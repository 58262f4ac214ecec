"""Finding the learning rate of any optimiser, by short runs on a copy."""
