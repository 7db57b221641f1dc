"""The package builds from each kind of source, and works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from ddpwatch import _native

ROOT = Path(__file__).parents[1]
SOURCE_FILES = [
    "CMakeLists.txt",
    "LICENSE",
    "MANIFEST.in",
    "README.md",
    "pyproject.toml",
    "setup.py",
]
# The default tests build with what is installed, so that they need no network.
OFFLINE = ["--no-index", "--no-build-isolation"]
NO_INDEX = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": os.devnull, "PIP_CONFIG_FILE": os.devnull}
EMPTY_BUILD = """cmake_minimum_required(VERSION 3.24)
project(empty NONE)
file(TOUCH ${CMAKE_BINARY_DIR}/_native.so)
"""
# Optimizing the kernels takes a minute. Every other test runs on a build that has done so.
UNOPTIMIZED = 'set(CMAKE_CXX_FLAGS_RELEASE "-O0" CACHE STRING "")'

PROBE = """
import json, ddpwatch
from ddpwatch import _native, fingerprints
print(json.dumps({
    "files": [ddpwatch.__file__, _native.__file__],
    "cuda": _native.CUDA_BUILD,
    "passed": {status.name: status.passed for status in fingerprints.self_test()},
}))
"""

# Stands in for a GPU's driver, which is all that setup.py asks of one.
DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }'


def run(*command, cwd, check=True, **variables):
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("DDPWATCH_")}
    done = subprocess.run(
        command,
        cwd=cwd,
        env=inherited | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )
    assert (done.returncode == 0) == check, done.stdout
    return done.stdout


def copy_source(folder):
    built = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("ddpwatch", "csrc"):
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    for name in SOURCE_FILES:
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")


def install_and_probe(requirement, folder, *options, **variables):
    """Returns what the installed package says of its CUDA kernel."""
    site, elsewhere = folder / "site", folder / "elsewhere"
    elsewhere.mkdir()
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", site]
    run(*pip, *options, requirement, cwd=elsewhere, **variables)
    output = run(sys.executable, "-c", PROBE, cwd=elsewhere, PYTHONPATH=site)
    found = json.loads(output.splitlines()[-1])
    assert all(Path(file).is_relative_to(site) for file in found["files"])
    assert found["passed"]["portable"] and False not in found["passed"].values()
    assert "diff" in run(site / "bin" / "ddpwatch", "--help", cwd=elsewhere, PYTHONPATH=site)
    return found["cuda"]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist, and a wheel built from that sdist on a machine without CUDA."""
    source = copy_source(tmp_path_factory.mktemp("source"))
    switches = {"CUDA_HOME": source / "absent", "DDPWATCH_CUDA": 0, "DDPWATCH_WERROR": 1}
    switches["CMAKE_TOOLCHAIN_FILE"] = toolchain = source / "unoptimized.cmake"
    toolchain.write_text(UNOPTIMIZED)
    run(sys.executable, "-m", "build", "--no-isolation", "-x", cwd=source, **switches)
    return source / "dist"


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(p.relative_to(folder.parent)) for p in paths if p.suffix not in (".pyc", ".so")}


def test_the_archives_hold_every_file(dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        assert files_under(dist.parent / "csrc") <= {n.partition("/")[2] for n in sdist.getnames()}
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    (extension,) = (name for name in names if name.endswith(".so"))
    assert names - {extension} == files_under(dist.parent / "ddpwatch")
    assert "ddpwatch/py.typed" in names


def test_the_wheel_works_outside_the_checkout(dist, tmp_path):
    assert install_and_probe(next(dist.glob("*.whl")), tmp_path, "--no-index") is None


def test_an_unbuilt_clone_uses_the_installed_kernels_or_says_what_to_do(dist, source, tmp_path):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    # Without `site`, no editable install of this checkout takes part.
    python, libraries = [sys.executable, "-S"], sysconfig.get_path("purelib")
    output = run(*python, "-m", "ddpwatch", "info", cwd=source, PYTHONPATH=f"{site}:{libraries}")
    assert "self-test passed" in output

    advice = f"ddpwatch: its kernels are not built for this Python; run: pip install {source}\n"
    assert run(*python, "-m", "ddpwatch", "demo", cwd=source, check=False, PYTHONPATH="") == advice
    attach = "import ddpwatch; ddpwatch.attach"
    assert run(*python, "-c", attach, cwd=source, check=False, PYTHONPATH="").endswith(advice)


@pytest.mark.skipif(sys.platform != "linux", reason="uses ldd")
def test_the_extension_links_neither_torch_nor_cuda(tmp_path):
    libraries = [
        line.split()[0] for line in run("ldd", _native.__file__, cwd=tmp_path).splitlines()
    ]
    assert any(name.startswith("libc.") for name in libraries)
    assert not [name for name in libraries if name.startswith(("libtorch", "libc10", "libcu"))]


@pytest.mark.skipif(
    not shutil.which("nvcc") or os.environ.get("DDPWATCH_CUDA") == "0", reason="needs nvcc"
)
def test_the_cuda_kernel_is_built_where_there_is_nvcc():
    assert "sm_90" in _native.CUDA_BUILD


def fake_driver(folder, version):
    (folder / "driver.cpp").write_text(DRIVER)
    run("c++", "-shared", f"-DVERSION={version}", "driver.cpp", "-olibcuda.so.1", cwd=folder)
    return folder


def fake_toolkit(folder, release):
    """An nvcc that knows its version and compiles nothing."""
    nvcc = folder / "toolkit" / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "tools, release {release}, V"\n')
    nvcc.chmod(0o755)
    return nvcc.parents[1]


@pytest.mark.parametrize(("switch", "required"), [("1", True), ("", False), ("0", False)])
def test_nvcc_is_a_build_requirement_only_if_the_kernel_is_required(source, switch, required):
    script = "from setuptools import build_meta as b; print(b.get_requires_for_build_wheel())"
    variables = {"CUDA_HOME": source / "absent", "DDPWATCH_CUDA": switch}
    output = run(sys.executable, "-c", script, cwd=source, **variables)
    assert ("cuda-toolkit" in output.splitlines()[-1]) == required


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")
@pytest.mark.parametrize(
    ("driver", "toolkit", "fetched"),
    [(0, None, True), (13000, "11.2", True), (0, "12.4", False), (12080, None, False)],
)
def test_nvcc_is_fetched_unless_there_is_a_toolkit_or_an_old_driver(
    source, driver, toolkit, fetched
):
    """Without an index the fetch fails, and the build must go on, here to an empty extension."""
    (source / "CMakeLists.txt").write_text(EMPTY_BUILD)
    home = fake_toolkit(source, toolkit) if toolkit else source / "absent"
    libraries = fake_driver(source, driver)
    output = build_in_place(source, CUDA_HOME=home, LD_LIBRARY_PATH=libraries, **NO_INDEX)
    assert ("No matching distribution found for cuda-toolkit" in output) == fetched
    assert ("the CUDA kernel is left out" in output) == (toolkit != "12.4")
    assert list(source.glob("ddpwatch/_native*.so"))


def build_in_place(source, **keywords):
    return run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, **keywords)


def test_a_misspelt_switch_is_refused(source):
    output = build_in_place(source, check=False, DDPWATCH_CUDA="yes")
    assert "DDPWATCH_CUDA must be 0 or 1, not 'yes'" in output


def test_a_required_kernel_that_cannot_be_built_fails_the_build(source):
    home = fake_toolkit(source, "12.4")
    output = build_in_place(source, check=False, DDPWATCH_CUDA=1, CUDA_HOME=home)
    assert "CMake could not build" in output


@pytest.mark.extended
def test_a_broken_nvcc_still_leaves_the_cpu_kernels(source, tmp_path):
    home = fake_toolkit(tmp_path, "12.4")
    assert install_and_probe(source, tmp_path, *OFFLINE, CUDA_HOME=home) is None


@pytest.mark.extended
@pytest.mark.parametrize("file", ["cpu/scalar.cpp", "cuda/launch.cu"])
def test_werror_turns_a_warning_into_an_error(source, file):
    if file.endswith(".cu") and not _native.CUDA_BUILD:
        pytest.skip("needs nvcc")
    with open(source / "csrc" / file, "a") as code:
        code.write("void careless() { int never_used; }\n")
    output = build_in_place(source, check=False, DDPWATCH_WERROR=1, CUDAARCHS="90")
    assert any("error" in line and "never_used" in line for line in output.splitlines())


@pytest.mark.extended
def test_the_sdist_installs_where_nvcc_cannot_be_fetched(dist, tmp_path):
    sdist, home = next(dist.glob("*.tar.gz")), tmp_path / "absent"
    assert install_and_probe(sdist, tmp_path, *OFFLINE, CUDA_HOME=home, **NO_INDEX) is None


@pytest.mark.extended
def test_a_git_url_installs(source, tmp_path):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Add everything"]):
        run("git", *arguments, cwd=source)
    built = install_and_probe(f"git+{source.as_uri()}", tmp_path, DDPWATCH_WERROR=1)
    assert bool(built) == bool(_native.CUDA_BUILD)


@pytest.mark.extended
@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")
@pytest.mark.parametrize("switch", ["", "1"])
def test_an_image_without_a_toolkit_or_a_driver_gets_the_kernel(source, tmp_path, switch):
    variables = {"CUDA_HOME": tmp_path / "absent", "DDPWATCH_WERROR": 1, "CUDAARCHS": "90"}
    built = install_and_probe(source, tmp_path, DDPWATCH_CUDA=switch, **variables)
    assert built.startswith("CUDA 13.0") and "sm_90" in built
