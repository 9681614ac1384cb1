"""The command line: `main.COMMANDS` names the function of each command."""
