"""What a run leaves to be remembered, and how it compares with those that are."""
