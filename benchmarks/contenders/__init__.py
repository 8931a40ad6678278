"""What is timed. Each module is imported only by a worker that has its framework."""
