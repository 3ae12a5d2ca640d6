"""The bit-exact integer emulator."""
