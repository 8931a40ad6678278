"""Serving an export in one process."""
