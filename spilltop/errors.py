class UsageError(Exception):
    """Something that the user can put right. It is printed as one line, with exit code 2."""
