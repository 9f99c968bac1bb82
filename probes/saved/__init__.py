"""Files that turn into Samples."""
