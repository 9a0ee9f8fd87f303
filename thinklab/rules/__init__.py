"""Rules: the ways to limit the thinking, and the `Trace` that holds an output to one.

A rule is a subclass of `Rule` under `@register`, in a module that is imported here.
"""

import thinklab.rules.bias
import thinklab.rules.early_exit
import thinklab.rules.effort
import thinklab.rules.hint
import thinklab.rules.injection
import thinklab.rules.off
import thinklab.rules.prompted
import thinklab.rules.truncate  # noqa: F401
