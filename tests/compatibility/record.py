"""Records what the imported ddpwatch offers and stores, through its public surface alone.

To record a release, copy this folder into its built tree, and run there:

    PYTHONPATH=$PWD python -m tests.compatibility.record FOLDER

Then delete from FOLDER/surface.json the facts that the release's user docs do not show.

A surface is a flat dict of facts, so that an addition is a new key and changes no old one.
"""

import argparse
import base64
import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import json
import os
import pickle
import re
import runpy
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
import yaml
from prometheus_client.parser import text_string_to_metric_families
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ddpwatch
from tests import network
from tests.ranks import run_ranks

PLAIN = (bool, int, float, str, tuple, type(None))
DTYPES = "float64 float32 float16 bfloat16 float8_e4m3fn complex64 int64 int8 bool"
CHANGED_ELEMENT = 1234
WITH_ARGUMENTS = "attach check fingerprint manifest verify resync LocalShard DDPWatchCallback"
"""The docs name the arguments of these calls. Nothing is promised about those of the others."""


def command(*arguments):
    """Runs `python -m ddpwatch` in this process, and returns its exit code."""
    with mock.patch.object(sys, "argv", ["ddpwatch", *map(str, arguments)]):
        try:
            runpy.run_module("ddpwatch", run_name="__main__")
        except SystemExit as ending:
            return ending.code


def names():
    facts = {}
    for name in ddpwatch.__all__:
        facts |= _describe(f"ddpwatch.{name}", getattr(ddpwatch, name))
    return facts


def callbacks():
    facts = {}
    for module in ("ddpwatch.lightning", "ddpwatch.transformers"):
        callback = importlib.import_module(module).DDPWatchCallback
        facts |= _describe(f"{module}.DDPWatchCallback", callback)
    return facts


def _describe(name, thing):
    if not callable(thing):
        return {name: repr(thing) if isinstance(thing, PLAIN) else "attribute"}
    facts = {name: "class" if inspect.isclass(thing) else "function"}
    if name.rpartition(".")[2] in WITH_ARGUMENTS.split():
        facts |= _signature(name, thing)
    if not inspect.isclass(thing):
        return facts
    if issubclass(thing, str):
        facts[f"{name} is a str"] = True
    if issubclass(thing, enum.Enum):
        return facts | {f"{name}.{key}": member.value for key, member in thing.__members__.items()}
    fields = getattr(thing, "__dataclass_fields__", {})
    ours = [base for base in thing.__mro__ if base.__module__.startswith("ddpwatch")]
    for member in sorted({*fields, *(key for base in ours for key in vars(base))}):
        if not member.startswith("_"):
            value = getattr(thing, member, None)
            key = f"{name}.{member}"
            facts |= _describe(key, value) if callable(value) else {key: "attribute"}
    return facts


def _signature(name, function):
    facts, required = {}, []
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        fact, stars = p.kind.description, {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind)
        if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD):
            fact += f", at {position}"
        if p.default is not p.empty:
            # How a sentinel prints is private. `options` and `commands` see what it stands for.
            fact += f", default {p.default!r}" if isinstance(p.default, PLAIN) else ", optional"
        elif not stars:
            required.append(p.name)
        facts[f"{name}({stars or p.name})"] = fact
    return facts | {f"{name} requires": required}


def commands():
    # The help text leaves out how many values a flag takes, and most defaults.
    spy = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with spy as parse:
        command("--help")
    return _arguments("ddpwatch", parse.call_args.args[0])


def _arguments(words, parser):
    facts, required = {}, []
    positionals = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                facts |= _arguments(f"{words} {name}", subparser)
            continue
        for flag in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            # `run` leaves its defaults to `attach`, and tells them only in its help.
            told = re.search(r"\(default: (.*)\)", action.help or "")
            default = told[1] if told and action.default is None else action.default
            repeats = ", repeats" * isinstance(action, argparse._AppendAction)
            count = 1 if action.nargs is None else action.nargs
            facts[f"{words} {flag}"] = f"takes {count}, default {default}{repeats}"
            facts |= {f"{words} {flag} {choice}": "choice" for choice in action.choices or ()}
            # Python versions disagree on whether a remainder is required.
            if action.required and action.nargs != argparse.REMAINDER:
                required.append(flag)
    return {words: "command", f"{words} requires": required} | facts


def alerts():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        command("alerts", folder)
        facts = dict.fromkeys(sorted(os.listdir(folder)), "file")
        groups = yaml.safe_load(Path(folder, "rules.yml").read_text())["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        if "alert" in rule:
            facts[rule["alert"]] = rule["labels"]["severity"]
        else:
            facts[rule["record"]] = "recording rule"
    return facts


def metrics():
    seen, facts = _diverged_job(), {}
    for text in (seen["scrape"], run_ranks(_lose_a_rank, 2)[0].value):
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                facts[sample.name] = family.type
                facts |= {f"{sample.name}{{{label}}}": "label" for label in sample.labels}
    facts |= {f"monitor.metrics()[{key!r}]": "key" for key in seen["metrics"]}
    return facts | {"route": urlsplit(seen["url"]).path}


def options():
    seen = _diverged_job()
    kinds = {finding.kind for finding in seen["last"].findings}
    return {
        "default every": seen["metrics"]["ddpwatch/check_interval_steps"],
        "default address": urlsplit(seen["url"]).hostname,
        "default report_dir": list(seen["files"]),
        "default parameters_only": "optimizer_state" not in kinds,
    } | run_ranks(_obey_variables, 2)[0].value


def _attach(**arguments):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    for name in ("frozen", "broken", "local"):
        model.register_parameter(name, nn.Parameter(torch.ones(8, 8), requires_grad=False))
    model.register_buffer("scale", torch.ones(4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    ddp = nn.parallel.DistributedDataParallel(model)
    return ddp, optimizer, ddpwatch.attach(ddp, optimizer, **arguments)


@functools.cache
def _diverged_job():
    return run_ranks(_diverge, 2)[0].value


def _diverge(rank):
    socket.gethostname = lambda: f"node{rank}"
    ddp, optimizer, monitor = _attach(port=0, ignore=["local"])
    monitor.flush()
    for _ in range(5):
        optimizer.zero_grad()
        ddp(torch.randn(4, 8)).square().mean().backward()
        ddp.module.broken[0, 0] = torch.nan
        if rank == 1:
            optimizer.param_groups[0]["lr"] = 0.02
            ddp.module[0].weight.grad *= 2
            ddp.module.frozen[3, 5] = 1.5
            ddp.module.scale += 1
        optimizer.step()
        last = monitor.check()
    if rank == 0:
        # A report holds its absolute path, which must not be stored.
        here = f"{Path.cwd()}/"
        return {
            "files": {str(p): p.read_text().replace(here, "") for p in Path().glob("*/*.json")},
            "last": dataclasses.replace(last, path=last.path and last.path.removeprefix(here)),
            "url": monitor.metrics_url,
            "scrape": _scrape(monitor),
            "metrics": monitor.metrics(),
        }


def _lose_a_rank(rank):
    """Some series exist only while a rank is missing, and one label only for a second monitor."""
    first = _attach(port=0)[2]
    _, optimizer, second = _attach(port=0, timeout=0.1)
    text = None
    if rank == 0:
        optimizer.step()
        network.until(lambda: second.flush() or any(r.step for r in second.reports), "the verdict")
        text = _scrape(first)
    dist.barrier()
    return text


def _scrape(monitor):
    return network.fetch(f"http://127.0.0.1:{urlsplit(monitor.metrics_url).port}/metrics")


def _obey_variables(rank):
    other_loopback = "127.0.0.2" if sys.platform == "linux" else "::1"
    os.environ.update(
        DDPWATCH_ADDRESS=other_loopback,
        DDPWATCH_EVERY="7",
        DDPWATCH_IGNORE="local,broken",
        DDPWATCH_KERNEL="reference",
        DDPWATCH_PORT="0",
        DDPWATCH_REPORT_DIR="elsewhere",
        DDPWATCH_RUN="chosen",
        DDPWATCH_TEXTFILE="job.prom",
    )
    ddp, _, monitor = _attach()
    url = monitor.metrics_url
    ddp.module.frozen += rank
    report = monitor.check()
    monitor.detach()
    if rank:
        return None
    written = Path("job.prom").exists()
    text = Path("job.prom").read_text() if written else ""
    facts = {
        "DDPWATCH_ADDRESS": urlsplit(url).hostname == other_loopback,
        "DDPWATCH_EVERY": monitor.metrics()["ddpwatch/check_interval_steps"],
        "DDPWATCH_IGNORE": sorted(name for left in report.uncompared for name in left.examples),
        "DDPWATCH_KERNEL": 'kernel="reference"' in text,
        "DDPWATCH_PORT": urlsplit(url).port != ddpwatch.DEFAULT_PORT,
        "DDPWATCH_REPORT_DIR": Path("elsewhere").is_dir(),
        "DDPWATCH_RUN": 'run="chosen"' in text,
        "DDPWATCH_TEXTFILE": written,
    }
    # These act slowly or elsewhere, but the refusal of a bad value shows that they are read.
    rest = "on_divergence tolerance timeout parameters_only pushgateway scrape_wait"
    rest += " start_step history"
    for variable in (f"DDPWATCH_{name}" for name in rest.upper().split()):
        with mock.patch.dict(os.environ, {variable: "bad://"}):
            try:
                ddpwatch.attach(ddp).detach()
            except ValueError as error:
                facts[variable] = variable in str(error)
    with mock.patch.dict(os.environ, DDPWATCH_DISABLE="1"):
        facts["DDPWATCH_DISABLE"] = str(ddpwatch.attach(ddp).check().status)
    return facts


SURFACES = (names, callbacks, commands, alerts, metrics, options)


def tensors():
    """Returns tensors of small whole numbers over 8, which every torch rounds alike."""
    values = (torch.arange(5000) * 37 % 251 - 125).reshape(50, 100) / 8
    made = {name: values.to(getattr(torch, name)) for name in DTYPES.split()}
    made |= {"transposed": values.T, "sparse": values.to_sparse(), "empty": values[:0]}
    for name, value in (("changed", 100.0), ("infinite", torch.inf)):
        made[name] = values.clone()
        made[name].view(-1)[CHANGED_ELEMENT] = value
    return made


def trained(shard=lambda model: None):
    """Returns a model and its optimizer after one step, in which nothing is rounded."""
    values = tensors()["float32"]
    model = nn.Sequential(nn.Embedding(50, 100), nn.Linear(100, 50))
    model[1].weight = model[0].weight
    model[0].weight.data.copy_(values)
    model[1].bias.data.copy_(values[:, 0])
    model.register_buffer("count", torch.tensor(7))
    model.register_buffer("näme\n", values.bfloat16().T)
    model.register_buffer("cache", torch.rand(3))
    shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    return model, optimizer


def _save_manifest(rank, path):
    shard = functools.partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
    ddpwatch.manifest(*trained(shard), ignore=["cache"]).save(path)


def record(folder):
    def write(name, data):
        (folder / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")

    folder.mkdir(parents=True)  # What a release gave is never recorded again.
    write("surface", {surface.__name__: surface() for surface in SURFACES})

    seen = _diverged_job()
    (text,), report = seen["files"].values(), seen["last"]
    (folder / "report-first.json").write_text(text)
    (folder / "report-last.json").write_text(json.dumps(report.to_dict()) + "\n")

    prints = dict(zip(tensors(), ddpwatch.fingerprint(list(tensors().values())), strict=True))
    write(
        "fingerprints",
        {
            name: {
                "bytes": base64.b64encode(each.to_bytes()).decode(),
                "hash": each.hash,
                "norm": str(each.norm()),  # JSON has no Inf.
                "distance": str(each.distance(prints["float32"])),
            }
            for name, each in prints.items()
        },
    )

    run_ranks(_save_manifest, 2, folder.resolve() / "manifest.json")

    things = (report, prints["float32"])
    pickles = {type(x).__name__: pickle.dumps(x, protocol=2) for x in things}  # As torch.save does.
    write("pickles", {name: base64.b64encode(data).decode() for name, data in pickles.items()})


if __name__ == "__main__":
    record(Path(sys.argv[1]))
    # An editable install supplies any module that the tree at hand lacks.
    home = Path(ddpwatch.__file__).parent
    loaded = [module for name, module in sys.modules.items() if name.startswith("ddpwatch.")]
    assert all(Path(module.__file__).is_relative_to(home) for module in loaded)
    print(f"recorded {home}")
