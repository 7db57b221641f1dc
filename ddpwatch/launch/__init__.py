"""`ddpwatch run`: starts a script, and attaches as its optimizers first step.

Only `attacher` and `models` may import torch. The other modules run before the script does, and
torch reads variables that the script has yet to set.
"""

BY_HAND = "call ddpwatch.attach(model) in the script, and monitor.step() after each update"
