"""What a budget means: request fields, markers, rules, and the state of one output under them."""
