"""Front ends on the compiler: `explain`, `why`, `check_rule`, `compare` and the command."""
