"""What the compiler knows about each operator."""
