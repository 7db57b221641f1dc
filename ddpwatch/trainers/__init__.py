"""What the callbacks for Lightning and Hugging Face's Trainer have in common."""

from ddpwatch.trainers.session import Watch

__all__ = ["Watch"]
