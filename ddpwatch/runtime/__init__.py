"""What runs on the training thread: hooks, steps, the policy, blocking checks and shutdown."""
