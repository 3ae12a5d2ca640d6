"""Loading and running compiled models."""
