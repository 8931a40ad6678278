"""The keras-sharded-emb command."""
