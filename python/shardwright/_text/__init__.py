"""Between text and tokens: what `prepare` and `generate` are made of."""
