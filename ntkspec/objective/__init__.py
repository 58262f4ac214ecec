"""What is minimised: losses, and sums of terms."""
