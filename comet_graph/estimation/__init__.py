"""The one model of memory and of time. It reads a plan, and runs nothing."""
