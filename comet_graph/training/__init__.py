"""The train command: data, loop and checkpoints."""
