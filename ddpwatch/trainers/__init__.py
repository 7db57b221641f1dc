"""What the callbacks for Lightning and Hugging Face's Trainer have in common."""

from ddpwatch.trainers.session import TrainerSession

__all__ = ["TrainerSession"]
