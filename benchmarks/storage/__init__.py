"""Tables on disk, rows in 16 bits, and eviction. Each module is a command."""
