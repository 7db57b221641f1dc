from tests.checkpoints.conftest import diff, tiny_blocks

__all__ = ["diff", "tiny_blocks"]
