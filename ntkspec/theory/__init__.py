"""What a spectrum predicts: decay, learning time, bounds, evidence and learning curves."""
