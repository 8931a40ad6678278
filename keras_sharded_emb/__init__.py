"""Row-sharded embedding tables for Keras."""
