"""`make demo`: a small sample of Fashion-MNIST, and the job that trains on it."""
