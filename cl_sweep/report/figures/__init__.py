"""The general figures. Only `--report` imports them, and with them matplotlib."""
