"""`check_rule`: whether a rule keeps its promise."""
