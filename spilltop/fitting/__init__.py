"""What `spilltop fit` is asked, and how it answers."""
