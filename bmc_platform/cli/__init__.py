"""The `bmc` command."""
