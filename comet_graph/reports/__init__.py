"""Plans and measurements, laid out for people."""
