"""What a shared store's failures raise."""


class StoreError(ConnectionError):
    """The store cannot be reached, or lacks rows that it should have."""


class VersionGoneError(StoreError):
    """The store does not hold this export: not yet, or no longer."""
