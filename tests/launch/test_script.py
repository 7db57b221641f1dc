"""A script cannot tell `ddpwatch run` from the interpreter. None of these imports torch."""

import os
import py_compile
import signal
import subprocess
import sys
import zipfile

import pytest

from tests import network, ranks

NEVER = "ddpwatch: never attached"
SELF_PORTRAIT = """
import atexit, pickle, sys

class Config:
    pass

def portrait():
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, sorted(vars(main)), vars(main) is globals())
    print(__name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__))
    print(type(pickle.loads(pickle.dumps(Config()))) is Config, "torch" in sys.modules)

portrait()
atexit.register(lambda: print(pickle.dumps(Config()), sys.argv))
"""
AWKWARD = ["--every", "x", "-m", "--", "--t", "-h", "", "a b", "--version"]


def python(*command, folder, **variables):
    return subprocess.run(
        [sys.executable, *command],
        cwd=folder,
        env=ranks.environment(**variables),
        capture_output=True,
        text=True,
        timeout=3 * network.PATIENCE,
        check=False,
    )


def watched(*command, folder, **variables):
    return python("-m", "ddpwatch", "run", *command, folder=folder, **variables)


def assert_alike(*command, folder, **variables):
    plain = python(*command, folder=folder, **variables)
    ours = watched(*command, folder=folder, **variables)
    lines = ours.stderr.splitlines(keepends=True)
    errors = "".join(line for line in lines if not line.startswith(NEVER))
    assert (ours.returncode, ours.stdout, errors) == (plain.returncode, plain.stdout, plain.stderr)
    return ours


@pytest.mark.parametrize(
    "target",
    [
        "./project/train.py",
        "link.py",
        "train.pyc",
        "project",
        "app.zip",
        "-m project.train",
        "-m project",
    ],
)
def test_the_script_sees_what_it_would_have(tmp_path, target):
    (tmp_path / "project").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "project" / name).write_text(SELF_PORTRAIT)
    (tmp_path / "project/__init__.py").touch()
    (tmp_path / "link.py").symlink_to("project/train.py")
    py_compile.compile(tmp_path / "project/train.py", tmp_path / "train.pyc")
    with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SELF_PORTRAIT)
    result = assert_alike(*target.split(), *AWKWARD, folder=tmp_path)
    assert result.returncode == 0
    assert "True False" in result.stdout


def test_a_safe_path_stays_safe(tmp_path):
    (tmp_path / "train.py").write_text(SELF_PORTRAIT)
    assert assert_alike("train.py", folder=tmp_path, PYTHONSAFEPATH=1).returncode == 0


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('no data')", 1),
        ("def f():\n  try: 1 / 0\n  except Exception as e: raise KeyError(1) from e\nf()", 1),
        ("import sys\nsys.excepthook = lambda k, e, t: print(t.tb_lineno, t.tb_next)\n1 / 0", 1),
        ("def f(:", 1),
        ("raise KeyboardInterrupt", -signal.SIGINT),
    ],
)
def test_it_ends_as_it_would_have(tmp_path, source, code):
    (tmp_path / "train.py").write_text(source + "\n")
    assert assert_alike("train.py", folder=tmp_path).returncode == code


@pytest.mark.parametrize("name", ["train", "missing"])
def test_a_module_fails_as_it_would_have(tmp_path, name):
    (tmp_path / "train.py").write_text("1 / 0\n")
    assert assert_alike("-m", name, folder=tmp_path).returncode == 1


def test_the_first_rank_says_that_it_never_attached(tmp_path):
    (tmp_path / "train.py").touch()
    said = watched("train.py", folder=tmp_path, RANK=0).stderr
    assert said.startswith(NEVER)
    assert "did not import torch" in said
    assert watched("train.py", folder=tmp_path, RANK=1).stderr == ""


def test_flags_win_over_variables(tmp_path):
    (tmp_path / "train.py").write_text(
        "from ddpwatch.core.options import resolve\n"
        "o = resolve({})\nprint(o.every, o.ignore, o.timeout)"
    )
    flags = ["--every", "7", "--ignore", "a.*", "--ignore", "b,c", "--"]
    result = watched(*flags, "train.py", folder=tmp_path, DDPWATCH_EVERY=3, DDPWATCH_TIMEOUT=5)
    assert result.stdout == "7 ('a.*', 'b', 'c') 5.0\n"


@pytest.mark.parametrize(
    ("command", "variables", "reason"),
    [
        ([], {}, "name the script"),
        (["absent.py"], {}, "there is no file absent.py"),
        (["python", "train.py"], {}, "leave out the interpreter"),
        (["--every", "0", "train.py"], {}, "--every must be a whole number"),
        (["train.py"], {"DDPWATCH_TIMEOUT": "soon"}, "DDPWATCH_TIMEOUT must be seconds"),
    ],
)
def test_bad_input_stops_before_the_script_starts(tmp_path, command, variables, reason):
    (tmp_path / "train.py").write_text("open('started', 'w')")
    result = watched(*command, folder=tmp_path, **variables)
    assert result.returncode == 2
    assert reason in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert os.listdir(tmp_path) == ["train.py"]


def test_disabled_it_only_runs_the_script(tmp_path):
    (tmp_path / "train.py").write_text("import os; print(os.environ.get('DDPWATCH_EVERY'))")
    job = watched("--every", "5", "train.py", folder=tmp_path, DDPWATCH_DISABLE="on")
    assert (job.returncode, job.stdout) == (0, "None\n")
    assert job.stderr == "ddpwatch: disabled by DDPWATCH_DISABLE, so nothing is checked\n"
