"""What a table is, where its rows live, and how a rank stores them."""
