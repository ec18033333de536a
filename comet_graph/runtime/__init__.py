"""What a rewritten model needs while it trains. Imports nothing from the compiler."""
