"""Runs a plan on this rank, and keeps an exact copy of its weights after each step."""

import contextlib
import copy
import random

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from tests.fsdp.jobs import Block, Net, evaluate, fsdp1, fsdp2, mesh, shards_of
from tests.training import DDP, loss_of

_WRAPPERS = {
    "DDP": DDP,
    "ZeRO": DDP,
    "by hand": lambda model: model,
    "fully_shard": fsdp2,
    "HSDP": lambda model: fsdp2(model, mesh=mesh(2, 2)),
    "FSDP1": lambda model: fsdp1(model, use_orig_params=True),
}
_OPTIMIZERS = {
    "SGD": (torch.optim.SGD, {"lr": 0.02}),
    "momentum": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    "AdamW": (torch.optim.AdamW, {"lr": 0.003}),
}


def _local(tensor):
    return getattr(tensor, "_local_tensor", tensor).data


class Job:
    def __init__(self, plan, *, faulty):
        torch.manual_seed(plan.seed)
        self.plan, self.rank, self.faulty = plan, dist.get_rank(), faulty
        self.net = Net()
        self.net.blocks = nn.Sequential(*(Block() for _ in range(plan.depth)))
        self.net.blocks[0].requires_grad_("frozen layer" not in plan.habits)
        self.model = _WRAPPERS[plan.layout](self.net)
        self.parameters = [p for p in self.model.parameters() if p.requires_grad]
        self.chance = random.Random(plan.seed)
        matrices = [p for p in self.parameters if _local(p).numel() >= 32]
        self.victim = self.chance.choice(matrices or self.parameters)
        two = any("second optimizer" in habit for habit in plan.habits)
        self.shares = [self.parameters[:-2], self.parameters[-2:]] if two else [self.parameters]
        self.late = [self.shares[0].pop(0)] if "added group" in plan.habits and two else []
        self.optimizers = list(map(self._optimizer, self.shares))
        if "added group" in plan.habits and not two:
            self.late, self.shares = self.parameters[:2], [self.parameters[2:]]
            self.optimizers = [self._optimizer(self.shares[0])]
        self.retired, self.monitor, self.iteration = [], None, 0
        self.copies, self.before_repairs = [self._copy()], []

    def run(self, watch=None):
        if watch:
            options = {"every": self.plan.every, "start_step": self.plan.start_step}
            self.monitor = watch(self.model, self.optimizers, **options)
        while self.iteration < self.plan.steps:
            self.iteration += 1
            self._between_steps()
            self._passes()
            if not self._now("all skip"):
                self._step()
                self.copies.append(self._copy())
                self._save()
        if "export" in self.plan.habits and self.rank == 0:
            for parameter in self.parameters:
                _local(parameter).copy_(_local(parameter).half())
        if self.monitor:
            self.monitor.detach()
        dist.barrier()
        return self.copies, self.before_repairs

    def _optimizer(self, parameters):
        kind, settings = _OPTIMIZERS[self.plan.optimizer]
        if self.plan.layout == "ZeRO":
            return ZeroRedundancyOptimizer(parameters, kind, **settings)
        many = "many groups" in self.plan.habits
        return kind([{"params": [p]} for p in parameters] if many else parameters, **settings)

    def _rebuild(self, number):
        """Half of the scripts keep the old one alive, as a scheduler does."""
        self.retired += [self.optimizers[number]] * (self.plan.seed % 2)
        self.optimizers[number] = self._optimizer(self.shares[number])

    def _copy(self):
        return torch.cat([_local(p).flatten() for p in self.parameters]).numpy().tobytes()

    def _now(self, habit):
        return self.plan.habits.get(habit) == self.iteration

    def _fault(self, kind, *, lasting=False, everywhere=False):
        plan, since = self.plan, self.iteration - self.plan.fault_at
        here = self.faulty and plan.fault == kind and (everywhere or self.rank == plan.fault_rank)
        return here and 0 <= since < (plan.fault_length if lasting else 1)

    @torch.no_grad()
    def _between_steps(self):
        if self._now("added group"):
            self.optimizers[0].add_param_group({"params": self.late})
            self.shares[0] = [*self.shares[0], *self.late]
        for number, optimizer in enumerate(self.optimizers):
            if self._now("reload"):
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            if self._now("new optimizer"):
                self._rebuild(number)
        if "evaluation" in self.plan.habits and self.iteration % 4 == 0:
            self._evaluate()
        if self._now("average swapped in"):
            saved = [each.clone() for each in shards_of(self.model)]
            for each in shards_of(self.model):
                each.data.mul_(0.5)
            self._evaluate()
            for each, value in zip(shards_of(self.model), saved, strict=True):
                each.data.copy_(value)
        if self._fault("clear"):
            self.optimizers[0].state.clear()
        if self._fault("rebuild"):
            self._rebuild(self.plan.seed // 2 % len(self.optimizers))
        values = _local(self.victim).view(-1)
        if self._fault("flip"):
            values.view(torch.int32)[self.chance.randrange(len(values))] ^= 1 << 20
        if self._fault("row"):
            values[18:24] = 0.125
        if self._fault("layer"):
            values.mul_(1.5)

    def _evaluate(self):
        evaluate(self.model, 3)
        if self.plan.layout == "FSDP1":
            self.model._handle.reshard(True)
        elif self.plan.sharded:
            self.model.reshard()

    def _passes(self):
        for parameter in self.parameters:
            parameter.grad = None
        forward = self.net if self._fault("bypass", lasting=True, everywhere=True) else self.model
        if "accumulation" in self.plan.habits:
            with self.model.no_sync() if isinstance(self.model, DDP) else contextlib.nullcontext():
                loss_of(forward, 500 + self.iteration).backward()
        loss = loss_of(forward, self.iteration)
        (loss * (torch.nan if self._fault("NaN loss") else 1.0)).backward()
        if self.plan.layout == "by hand":
            for parameter in self.parameters:
                dist.all_reduce(parameter.grad)
                parameter.grad /= dist.get_world_size()
        if "logging" in self.plan.habits and self.iteration % 3 == 0:
            dist.all_reduce(loss.detach())
        if "clipping" in self.plan.habits and self.plan.layout == "FSDP1":
            self.model.clip_grad_norm_(0.5)
        elif "clipping" in self.plan.habits:
            nn.utils.clip_grad_norm_(self.parameters, 0.5)
        if self._fault("gradient", lasting=True):
            for parameter in self.parameters:
                _local(parameter.grad).mul_(0.5)
        for kind, value in (("gradient element", 1.0), ("NaN element", torch.nan)):
            if self._fault(kind):
                _local(self.victim.grad).view(-1)[19] = value
        if self._fault("stale", everywhere=True):
            evaluate(self.model)

    def _step(self):
        stopped = self.faulty and self.plan.fault == "stop" and self.rank == self.plan.fault_rank
        if self._fault("skip") or (stopped and self.iteration >= self.plan.fault_at):
            return
        settings = _OPTIMIZERS[self.plan.optimizer][1]
        rate = settings["lr"] * (0.97**self.iteration if "scheduler" in self.plan.habits else 1)
        for group in (group for each in self.optimizers for group in each.param_groups):
            group["lr"], group["weight_decay"] = rate, 0.01
        group = self.optimizers[0].param_groups[-1]
        group["lr"] *= 3 if self._fault("rate", lasting=True) else 1
        group["weight_decay"] *= 30 if self._fault("decay", lasting=True) else 1
        seldom = "seldom second optimizer" in self.plan.habits and self.iteration % 2
        for optimizer in self.optimizers[:1] if seldom else self.optimizers:
            optimizer.step()

    def _save(self):
        saves = not {"checks before saves", "repair"}.isdisjoint(self.plan.habits)
        if self.monitor and saves and self.iteration % 6 == 0:
            report = self.monitor.check()
            if report.status == "diverged" and "repair" in self.plan.habits:
                self.before_repairs.append(self._copy())
                self.monitor.resync()
                self.copies[-1] = self._copy()
