"""The line that is logged at attach."""

from ddpwatch.core.context import World
from ddpwatch.core.text import counted, spell_bytes, spell_share
from ddpwatch.layout import Layout
from ddpwatch.outputs.job_log import NO_REPLICAS
from ddpwatch.sampling.selection import totals_of


def attach_line(world: World, layout: Layout, every: int, kernel: str, hooked: bool) -> str:
    """Returns the line that says at attach what is watched."""
    if not world.initialized:
        return (
            "there is no process group, so there is nothing to compare. In a distributed job, "
            "call attach() after init_process_group()"
        )
    if world.size == 1:
        return "the job has one rank, so there is nothing to compare"
    gathered = [shard for shard in layout.lone_shards if shard.gatherers]
    totals = totals_of(layout, {}, {shard.tensor.name for shard in gathered})
    share = f"{spell_share(totals.coverage.share)} of the model"
    if not layout.compares_parameters:
        reasons = ", ".join(group.reason for group in totals.uncompared)
        return f"watching {share} on rank 0 ({reasons or 'it has no parameters'}): {NO_REPLICAS}"
    size = f"{spell_bytes(totals.nbytes)}, {share}"
    sizes = sorted({len(replicas.ranks) for replicas in layout.replica_groups})
    ranks = f"{world.size} ranks"
    if sizes and sizes != [world.size]:
        ranks += f" in replica sets of {' and '.join(map(str, sizes))}"
    if units := {shard.unit: shard.unit_title for shard in layout.shards if shard.gatherers}:
        ranks += f", with the gathers of {counted(len(units), min(units.values()))}"
    unit = "step" if hooked else "monitor.step() call"
    interval = unit if every == 1 else counted(every, unit)
    skipped = sum(group.tensors for group in totals.uncompared)
    left_out = f"; {skipped} not compared" if skipped else ""
    return (
        f"watching {counted(totals.tensors, 'tensor')} ({size}{left_out}) on {ranks}, "
        f"every {interval}, with the {kernel} kernel"
    )
