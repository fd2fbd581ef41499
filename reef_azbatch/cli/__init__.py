"""The `reef-azbatch` command. A subcommand imports what is slow to load only when it runs."""
