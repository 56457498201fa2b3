"""The `circuitkit` command."""
