"""Making one Keras step on several ranks equal to that step on the joined batch."""
