"""Generated source and the exported folder."""
