"""The `snapsde` command: it parses, calls and prints. Everything heavy is imported by the command that needs it."""
