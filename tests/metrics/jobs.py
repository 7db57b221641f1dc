"""Two-rank training jobs in real processes."""

import contextlib
import os
import signal
from pathlib import Path

from tests.network import PATIENCE, free_port, until
from tests.ranks import start_python, torchrun_arguments

SCRIPT = Path(__file__).with_name("training_job.py")


class Job:
    """Options become DDPWATCH_* variables. Under torchrun, each rank takes seconds to start."""

    def __init__(self, folder: Path, *command, torchrun: bool = False, **options) -> None:
        self.folder = folder
        self._log = folder / "job.log"
        variables = {f"DDPWATCH_{name.upper()}": value for name, value in options.items()}
        variables |= {"PYTHONUNBUFFERED": 1, "no_proxy": "*", "HF_HUB_OFFLINE": 1}
        if torchrun:
            launches = [(torchrun_arguments(), {})]
        else:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
            group["LOCAL_WORLD_SIZE"] = "2"
            launches = [([], group | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
        command = command or [SCRIPT]
        self.processes = [
            start_python(*launcher, *command, folder=folder, log=self._log, **variables, **more)
            for launcher, more in launches
        ]

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def tell(self, command: str) -> None:
        (self.folder / command).touch()

    def until(self, condition, what: str):
        """Fails at once if the job dies first."""

        def alive_and_true():
            assert all(process.is_alive() for process in self.processes), self.output
            return condition()

        return until(alive_and_true, what)

    def wait(self) -> set[int]:
        for process in self.processes:
            process.join(PATIENCE)
        return {process.exitcode for process in self.processes}

    def finishes_unharmed(self) -> None:
        self.tell("stop")
        assert self.wait() == {0}
        for rank in (0, 1):
            assert f"rank {rank}: same weights True, checks ['in_sync']" in self.output
        assert "Traceback" not in self.output

    def close(self) -> None:
        for process in self.processes:
            process.terminate()  # torchrun passes this on to its ranks.
        for process in self.processes:
            process.join(PATIENCE)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        print(self.output)
