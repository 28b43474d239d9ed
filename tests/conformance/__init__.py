"""One suite, through the public API, that every backend passes unchanged."""
