"""The life of each request."""
