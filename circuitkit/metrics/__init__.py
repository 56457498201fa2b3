"""Metrics: `spec` says what each needs, without torch; `functions` computes them."""
