"""What `convert` and `shuffle` share: reading any file's positions in bulk, and filtering them."""
