"""The Textual app. It draws Frames and knows nothing of where they come from."""
