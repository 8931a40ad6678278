"""What a `fit` must remember, besides the model, to go on in another process."""
