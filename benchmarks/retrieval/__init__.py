"""Top-k and the full softmax, against FAISS and stock Keras."""
