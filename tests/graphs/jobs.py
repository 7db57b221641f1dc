"""Jobs that train eagerly for three steps, and then from a graph up to step 40."""

import functools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel as DDP

import ddpwatch
from tests.fsdp.jobs import Net, fsdp1, fsdp2, registering, watched
from tests.graphs import stand_in
from tests.graphs.stand_in import Graph, capture, local
from tests.network import until
from tests.training import flip, loss_of

JOBS = {}
job = registering(JOBS)
EAGER, STRIKE, STEPS, EVERY = 3, 24, 40, 10

WRAPPERS = {
    "ddp": lambda group: DDP(Net(), process_group=group),
    "fsdp2": lambda group: fsdp2(mesh=DeviceMesh.from_group(group, "cpu")),
    "fsdp1": lambda group: fsdp1(process_group=group),
}


def run(job):
    with stand_in.installed():
        return watched(job, every=EVERY)


@functools.cache
def twin_group():
    return dist.new_group()


class Training:
    """The rate is a tensor, as it must be for a scheduler to reach a captured step."""

    def __init__(self, wrapper="ddp", rate=torch.tensor, optimizers=1):
        self.model, self.twin = map(WRAPPERS[wrapper], (dist.group.WORLD, twin_group()))
        parameters = list(self.model.parameters())
        self.optimizers = [
            torch.optim.Adam(parameters[at::optimizers], rate(0.01), foreach=False)
            for at in range(optimizers)
        ]
        self.optimizer, self.step = self.optimizers[-1], 0

    def loss(self, model):
        return loss_of(model, self.step)

    def update(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def warm_up(self):
        for self.step in range(1, EAGER + 1):
            self.model.zero_grad()
            self.loss(self.model).backward()
            self.update()
        self.model.zero_grad()

    def capture(self, *, whole, then=lambda: None):
        with capture(graph := Graph(), *self.optimizers):
            self.loss(self.model).backward()
            graph.work.append(stand_in.passes(self.model, self.twin, self.loss))
            if whole:
                self.update()
                graph.work += map(stand_in.update, self.optimizers)
            then()
        return graph

    def steps(self, last=STEPS):
        while self.step < last:
            self.step += 1
            yield self.step


def wrong_rate(own):
    own.optimizer.param_groups[0]["lr"].mul_(2)


def write(own):
    for parameter in own.model.parameters():
        local(parameter).mul_(1.01)


def flipped_bit(own):
    flip(local(own.model.module.blocks[0].up.weight), (3, 3))


def nan(own):
    local(next(own.model.parameters())).fill_(torch.nan)


def scaled_gradients(own):
    for parameter in own.model.parameters():
        parameter.grad.mul_(0.5)


def passes_in_graph(rank, watch, wrapper, fault):
    own = Training(wrapper)
    watch(own.model, own.optimizer)
    own.warm_up()
    graph = own.capture(whole=False)
    for step in own.steps():
        graph.replay()
        if fault and (rank, step) == (1, STRIKE):
            if fault == "skip":
                continue
            fault(own)
        own.update()


def whole_in_graph(rank, watch, wrapper, fault, **options):
    own = Training(wrapper, **options)
    watch(own.model, own.optimizers)
    own.warm_up()
    graph = own.capture(whole=True)
    for step in own.steps():
        if fault and (rank, step) == (1, STRIKE):
            fault(own)
        graph.replay()


for kind, train in (("passes", passes_in_graph), ("whole", whole_in_graph)):
    for name in WRAPPERS:
        for fault in (None, wrong_rate, *[write, flipped_bit] * (name == "ddp")):
            key = kind, name, fault.__name__ if fault else "healthy"
            JOBS[key] = functools.partial(train, wrapper=name, fault=fault)
for name in ("ddp", "fsdp2"):
    JOBS["passes", name, "skip"] = functools.partial(passes_in_graph, wrapper=name, fault="skip")
JOBS["passes", "fsdp2", "nan"] = functools.partial(passes_in_graph, wrapper="fsdp2", fault=nan)
JOBS["scaled"] = functools.partial(passes_in_graph, wrapper="ddp", fault=scaled_gradients)
for fault in (None, wrong_rate):
    JOBS["two optimizers", bool(fault)] = functools.partial(
        whole_in_graph, wrapper="fsdp2", fault=fault, optimizers=2
    )


@job
def rate_without_effect(rank, watch):
    """A number that is assigned after the capture never reaches the graph."""
    assigned = []

    def assign(own):
        assigned.append(own.optimizer.param_groups[0])
        assigned[0]["lr"] = 0.5

    whole_in_graph(rank, watch, "fsdp2", assign, rate=float)
    return [group["lr"] for group in assigned]


@job
def wrong_rate_captured(rank, watch):
    own = Training(rate=float)
    watch(own.model, own.optimizer)
    own.warm_up()
    own.optimizer.param_groups[0]["lr"] *= 1 + rank
    graph = own.capture(whole=True)
    own.optimizer.param_groups[0]["lr"] = 0.01
    for _ in own.steps():
        graph.replay()


@job
def gradients_cleared_in_graph(rank, watch):
    """The zeros that a replay leaves are equal on all ranks, although the gradients were not."""
    own = Training()
    watch(own.model, own.optimizer, every=1)
    own.warm_up()
    graph = own.capture(whole=True, then=lambda: own.model.zero_grad(set_to_none=False))
    graph.work.insert(1, lambda: rank and own.step == 6 and scaled_gradients(own))
    graph.work.append(lambda: [local(each.grad).zero_() for each in own.model.parameters()])
    for _ in own.steps(6):
        graph.replay()


@job
def three_steps_in_one_graph(rank, watch):
    own = Training("fsdp2")
    watch(own.model, own.optimizer)
    own.warm_up()
    own.loss(own.model).backward()
    own.update()
    own.step += 1
    graph = own.capture(whole=True, then=lambda: [own.update() for _ in range(2)])
    graph.work += graph.work[-1:] * 2
    for _ in range((STEPS - own.step) // 3):
        graph.replay()


@job
def captured_by_another_thread(rank, watch):
    """Rank 0 captures an evaluation in the background, while its training goes on."""
    own, graph = Training(), Graph()
    watch(own.model, own.optimizer)
    with ThreadPoolExecutor(1) as background:
        for step in own.steps():
            if rank == 0 and step in (5, 7):
                background.submit(graph.capture_begin if step == 5 else graph.capture_end).result()
            elif rank == 0 and step > 7:
                graph.replay()
            own.model.zero_grad()
            own.loss(own.model).backward()
            own.update()


@job
def counted_by_hand_too(rank, watch):
    own = Training()
    monitor = watch(own.model, own.optimizer)
    own.warm_up()
    graph = own.capture(whole=True)
    for _ in own.steps():
        graph.replay()
        monitor.step()


@job
def captured_by_hand(rank, watch):
    own = Training()
    own.warm_up()
    monitor = watch(own.model, None)
    graph = own.capture(whole=True, then=monitor.step)
    for _ in own.steps(EAGER + STEPS):
        graph.replay()


@job
def passes_captured_before_attach(rank, watch):
    own = Training()
    own.warm_up()
    graph = own.capture(whole=False)
    watch(own.model, own.optimizer, every=1)
    for step in own.steps(6):
        graph.replay()
        if (rank, step) == (1, 6):
            scaled_gradients(own)
        own.update()


@job
def step_captured_before_attach(rank, watch):
    own = Training()
    own.warm_up()
    graph = own.capture(whole=True)
    monitor = watch(own.model, own.optimizer)
    for _ in own.steps(210):
        graph.replay()
    until(lambda: monitor.reports[-1].warning_codes, "the warning")


@job
def segments(rank, watch):
    """As under mode="reduce-overhead", the graphs hold kernels only, and DDP stays eager."""
    own = Training()
    watch(own.model, own.optimizer)
    with capture(graph := Graph()):
        torch.ones(3).sum()
    for step in own.steps():
        own.model.zero_grad()
        graph.replay()
        own.loss(own.model.module if step == STRIKE else own.model).backward()
        own.update()


@job
def evaluation_in_graph(rank, watch):
    own = Training()
    watch(own.model, own.optimizer)
    own.warm_up()
    graph = own.capture(whole=True)
    with capture(evaluation := Graph()), torch.no_grad():
        own.loss(own.model.module)
    replay = torch.compile(lambda: graph.replay(), backend="eager")
    graph.work[:] = map(torch.compiler.disable, graph.work)
    for _ in own.steps():
        replay()
    for _ in range(300):
        evaluation.replay()


@job
def raises(rank, watch):
    own = Training()
    watch(own.model, own.optimizer, on_divergence="raise")
    own.warm_up()
    graph = own.capture(whole=True)
    try:
        for step in own.steps():
            if (rank, step) == (1, STRIKE):
                flipped_bit(own)
            graph.replay()
    except ddpwatch.DivergenceError:
        return own.step


@job
def saves(rank, watch):
    own = Training("fsdp2")
    monitor = watch(own.model, own.optimizer)
    own.warm_up()
    graph = own.capture(whole=False)
    for _ in own.steps():
        graph.replay()
        own.update()
    dist.broadcast_object_list(folder := [tempfile.mkdtemp(dir=".")])
    with monitor.checkpoint(path := Path(folder[0], "step-40"), optimizer=False):
        torch.distributed.checkpoint.save(own.model.state_dict(), checkpoint_id=path)
    dist.barrier()
    return ddpwatch.last_good_checkpoint(folder[0]).name


def compiled(rank, watch, fault):
    """Dynamo leaves its graph for the hooks, in the first step and in the short ones after it."""
    torch.compiler.reset()
    own, graphs = Training(), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    watch(own.model, own.optimizer)
    update = torch.compile(own.optimizer.step, backend=backend)
    for step in own.steps():
        own.model.zero_grad()
        own.loss(own.model).backward()
        if fault and (rank, step) == (1, STRIKE):
            fault(own)
        update()
    return len(graphs)


for fault in (None, wrong_rate):
    JOBS["compiled", bool(fault)] = functools.partial(compiled, fault=fault)
