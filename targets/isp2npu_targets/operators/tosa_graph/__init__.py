"""The building blocks from which operators write their TOSA forms."""
