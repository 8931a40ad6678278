"""Times every public operation beside a peer or a floor."""
