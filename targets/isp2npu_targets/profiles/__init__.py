"""The built-in target profiles, one TOML file each."""
