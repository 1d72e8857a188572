"""Control flow and variables, which the evaluation loop runs itself and not through a kernel."""
