"""The one engine behind every layer: from ids to vectors, and gradients back."""
