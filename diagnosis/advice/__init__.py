"""A fix, and its wording for each kind of server and build."""
