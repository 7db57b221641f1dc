"""A whole job in one thread and in simulated time.

Everything from the schedule and the policy to the coordinator is the real code, over a real
in-memory store. Only the model, the collectives, the threads and the clock are simulated.
"""

import contextlib
import heapq
import itertools
import math
import random
import threading
from dataclasses import dataclass, field

import torch.distributed as dist

from ddpwatch.core.context import Diagnostics, MonitorContext, World
from ddpwatch.core.options import Options
from ddpwatch.core.records import StepLabel
from ddpwatch.exchange.thread import ExchangeLoop
from ddpwatch.exchange.timing import GRACE
from ddpwatch.outputs.reporter import Reporter
from ddpwatch.runtime.outstanding import OutstandingChecks
from ddpwatch.sampling.schedule import StepCounter
from ddpwatch.transport.store import StoreClient
from ddpwatch.verdict.analyzer import Analyzer
from tests.exchange.fakes import FakeBuilder, FakeCheck, info_of, summary_of

_LONGEST_JOB = 1e5


@dataclass
class Job:
    """An iteration is one all-reduce and, on the ranks that make it, one optimizer step."""

    size: int = 3
    iterations: int = 40
    every: int = 1
    policy: str = "warn"
    timeout: float = 10.0
    groups: int = 1
    """Ranks that are equal modulo this are replicas."""
    step_seconds: float = 0.2
    lag: float = 0.005
    """The most that the exchange thread takes to wake."""
    scrape_seconds: float = 0.0
    delays: dict[tuple[int, int], float] = field(default_factory=dict)
    """By (rank, iteration): a pause between the all-reduce and the step."""
    stalls: dict[tuple[int, int], float] = field(default_factory=dict)
    """By (rank, iteration): for how long the exchange thread does not run."""
    skips: set[tuple[int, int]] = field(default_factory=set)
    flips: set[tuple[int, int]] = field(default_factory=set)
    deaths: dict[int, int] = field(default_factory=dict)
    """By rank, the iteration. The others go on without it."""
    epoch: int = 0
    short: dict[int, int] = field(default_factory=dict)
    """By rank: for how many iterations at the end of each epoch it waits under Join."""
    sends: set[int] = field(default_factory=set)
    """Ranks that count a `send` as a further collective in each iteration."""
    epoch_sends: dict[int, int] = field(default_factory=dict)
    """By rank: how many it counts after each epoch."""
    deliveries: dict[tuple[int, int], float] = field(default_factory=dict)
    """By (rank, iteration): how long the GPU takes to deliver the fingerprints."""
    runs_ahead: bool = False
    """As under NCCL, a step only queues its all-reduce, and its fingerprints arrive after that."""
    outage: tuple[float, float] = (0.0, 0.0)
    """The seconds between which the store refuses every call."""
    seed: int = 0


class _Store:
    def __init__(self, simulation):
        self._simulation, self._store = simulation, dist.HashStore()

    def __getattr__(self, name):
        start, end = self._simulation.job.outage
        if start <= self._simulation.now < end:
            raise OSError("the store is down")
        return getattr(self._store, name)


class _Reporter(Reporter):
    """Prometheus comes after `scrape_seconds`."""

    def deliver_alert(self, then=lambda: None):
        scraped = threading.Event()
        self.simulation.after(self.simulation.job.scrape_seconds, lambda: (scraped.set(), then()))
        return scraped


class Rank:
    def __init__(self, simulation, rank):
        self.rank, self.job, self._simulation = rank, simulation.job, simulation
        self.raised: tuple[int, float] | None = None
        """The iteration and the time."""
        self.dead = self.finished = False
        self.longest_wait = 0.0
        self.reached = 0
        job, world = self.job, World(rank, self.job.size, f"node{rank}")
        options = Options(job.every, job.policy, timeout=job.timeout, port=None, report_dir=None)
        self.diagnostics = Diagnostics(rank)
        context = MonitorContext(world, options, self.diagnostics, lambda: simulation.now)
        self.counter = counter = StepCounter(job.every)
        self._collectives = 0
        counter.collectives_counter.collectives = lambda: self._collectives
        self.reporter = reporter = _Reporter(context, counter, "simulated")
        reporter.simulation = simulation
        store = StoreClient(lambda: simulation.store)
        self.loop = loop = ExchangeLoop(context, store, 0, counter, Analyzer(Options()), reporter)
        loop.worker.builder = FakeBuilder()
        self.checks = OutstandingChecks(
            context, loop.worker.queues, counter, lambda step: reporter.on_timeout(step, "stuck")
        )
        self._info = info_of(
            rank, range(rank % job.groups, job.size, job.groups), job.every, job.epoch > 0
        )
        self._weights = 1
        self._training, self._training_at = self._train(), 0.0
        self._exchange_at = self._stalled_until = 0.0
        self._woken = False

    @property
    def history(self):
        return self.reporter.history

    def run(self):
        """Runs both threads as far as they can go now. Returns when to do so again."""
        simulation, wakeups = self._simulation, self.loop.worker.queues.wakeups
        if not self.dead and simulation.now >= max(self._exchange_at, self._stalled_until):
            self.loop.run_once(woken=self._woken)
            self._exchange_at, self._woken = simulation.now + max(self.loop.pause(), 1e-4), False
        self._training_at = next(self._training, math.inf)
        while not wakeups.empty():
            wakeups.get()
            soon = simulation.now + simulation.chance.uniform(0, self.job.lag)
            self._exchange_at, self._woken = min(self._exchange_at, soon), True
        if self.dead:
            return math.inf
        return min(self._training_at, max(self._exchange_at, self._stalled_until))

    def _train(self):
        """Yields the time until which it has nothing to do. It may be resumed earlier."""
        job, simulation = self.job, self._simulation
        self.checks.submit(FakeCheck(self._info, summary_of(0, self._weights)))
        for iteration in range(1, job.iterations + 1):
            here = self.rank, iteration
            if job.deaths.get(self.rank) == iteration:
                self.dead = True
                break
            yield from self._sleep(job.step_seconds * simulation.chance.uniform(0.5, 1))
            self._collectives += 1 + (self.rank in job.sends)  # torch counts one as it starts.
            left = -iteration % job.epoch if job.epoch else math.inf
            joined = left < job.short.get(self.rank, 0)  # It then reads each result on the host.
            yield from simulation.all_reduce(self, iteration, waits=joined or not job.runs_ahead)
            if here in job.stalls:
                self._stalled_until = simulation.now + job.stalls[here]
            yield from self._sleep(job.delays.get(here, 0))
            self._weights += here in job.flips
            if not (joined or here in job.skips):
                yield from self._step(iteration)
                if self.checks.policy.to_raise(self.counter.steps):
                    self.raised = iteration, simulation.now
                    break
            if left == 0:  # Join ends with a broadcast from the rank that went on longest.
                self._collectives += 2
                yield from simulation.all_reduce(self, iteration + 0.25)
                longest = min(simulation.ranks, key=lambda r: (r.dead, job.short.get(r.rank, 0)))
                self._weights = longest._weights
                yield from simulation.all_reduce(self, iteration + 0.5)
                self._collectives += job.epoch_sends.get(self.rank, 0)
        simulation.leave(self)
        self.counter.flushed = True
        self.loop.worker.queues.wake()
        while self.checks.deadlines and not self.dead:
            yield from self._wait(min(self.checks.deadlines))
        self.finished = True

    def _step(self, iteration):
        """As Stepper and Sampler do it, with a wait that does not block."""
        checks, counter, schedule = self.checks, self.counter, self.counter.schedule
        checks.resume()
        step, forced = counter.steps + 1, checks.policy.force_check
        due = schedule.due(step, StepLabel(self._collectives, 0)) or forced
        self._weights, counter.steps = hash((self._weights, iteration)) % 2**63, step
        if due:
            regular = forced or schedule.regular(step)
            summary = summary_of(
                step, self._weights, self._collectives, iteration, schedule.offset, regular
            )
            simulation = self._simulation
            ready = simulation.now + self.job.deliveries.get((self.rank, iteration), 0)
            check = FakeCheck(
                self._info,
                summary,
                lambda: simulation.now >= ready and simulation.completed >= iteration,
            )
            checks.submit(check, waiting=(waits := checks.policy.waits))
            if waits:
                yield from self._wait(step)

    def _wait(self, step):
        began = self._simulation.now
        while step in self.checks.deadlines:
            yield self.checks.deadlines[step] + GRACE + 1e-6
            self.checks.expire(self._simulation.now - GRACE)
        self.longest_wait = max(self.longest_wait, self._simulation.now - began)

    def _sleep(self, seconds):
        until = self._simulation.now + seconds
        while self._simulation.now < until:
            yield until


class Simulation:
    def __init__(self, job):
        self.job, self.now, self.chance = job, 0.0, random.Random(job.seed)
        self.store = _Store(self)
        self._events, self._order = [], itertools.count()
        self._due = {}
        self.ranks = [Rank(self, rank) for rank in range(job.size)]
        self._members = set(self.ranks)
        self.completed = 0

    def run(self):
        """Until every rank has flushed, and one more timeout has passed."""
        self._wake_all()
        end = _LONGEST_JOB
        with contextlib.closing(self.ranks[0].reporter):
            while self._events and self.now < end:
                self.now, _, call = heapq.heappop(self._events)
                call()
                if (
                    end == _LONGEST_JOB
                    and not self._members
                    and all(r.finished for r in self.ranks)
                ):
                    end = self.now + 2 * self.job.timeout
        return self

    def after(self, seconds, call):
        self._push(self.now + seconds, lambda: (call(), self._wake_all()))

    def all_reduce(self, rank, number, waits=True):
        rank.reached = number
        self._complete()
        while waits and self.completed < number:
            yield math.inf

    def leave(self, rank):
        self._members.discard(rank)
        self._complete()

    def _complete(self):
        reached = min((rank.reached for rank in self._members), default=math.inf)
        if reached > self.completed:
            self.completed = reached
            self._wake_all()

    def _wake_all(self):
        for rank in self.ranks:
            self._schedule(rank, self.now)

    def _schedule(self, rank, time):
        if time < self._due.get(rank, math.inf):
            self._due[rank] = time
            self._push(time, lambda: self._run_rank(rank, time))

    def _run_rank(self, rank, time):
        if self._due.get(rank) == time:
            del self._due[rank]
            self._schedule(rank, rank.run())

    def _push(self, time, call):
        heapq.heappush(self._events, (time, next(self._order), call))
