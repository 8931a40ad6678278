"""Costs that must not grow with the number of increments, of ranks that saved, or of tables."""
