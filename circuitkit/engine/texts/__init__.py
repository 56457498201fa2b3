"""Work on whole texts: generating them, and their loss. Each circuit takes a pass of its own."""
