"""The `esvo` command: one module a subcommand."""
