"""An export's rows in Redis or Valkey. docs/store.md has the layout."""
