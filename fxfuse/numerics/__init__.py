"""The one accuracy check, for `check_rule`, the `verify` option and `compare`."""
