"""One form for what exporters write, a role for each weight, and a free batch."""
