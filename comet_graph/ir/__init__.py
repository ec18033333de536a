"""The graph that passes work on: its annotations, its plan, and the tools that build and edit it."""
