"""Training on several ranks: `distribute`, the loop, the step and the optimizers."""
