"""The runtime manager that adapts error bounds, and the policies it follows."""
