"""Predictor against its dense part, and as its export grows and changes."""
