"""The command-line interface: commands, shared options and terminal output."""
