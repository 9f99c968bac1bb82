"""The token budget: how fast decode should be, and where its time goes. See docs/speed.md."""
