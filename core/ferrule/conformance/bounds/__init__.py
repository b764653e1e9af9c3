"""The error analysis behind each op's tolerance, by the kind of op."""
