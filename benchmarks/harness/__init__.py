"""Runs contenders in worker processes, times them in turn, and reports."""
