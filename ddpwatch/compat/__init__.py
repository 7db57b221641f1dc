"""What ddpwatch needs from torch and Python beyond their public APIs."""
