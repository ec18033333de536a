"""`comet-graph train`. Start reading at `session.train`."""
