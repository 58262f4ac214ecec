"""From the object that a user passes to a function of parameters and points."""
