"""The ways to get ExLlamaV2's kernels onto a machine, best first. These functions only decide."""

from typing import NamedTuple

from gputop_llm.engines.setup.machine import Machine, Torch, Version

VERSION = "0.3.2"
OLDEST_CARD = (6, 0)
_RELEASE = f"https://github.com/turboderp-org/exllamav2/releases/download/v{VERSION}"
# The release's Linux x86-64 wheels, from the build matrix of its workflow: for each torch, its CUDA versions.
_PREBUILT = {
    "2.4.0": ((11, 8), (12, 1)),
    "2.5.0": ((11, 8), (12, 1)),
    "2.6.0": ((11, 8), (12, 4)),
    "2.7.0": ((12, 8),),
    "2.8.0": ((12, 8),),
    "2.9.0": ((12, 8),),
}
# Those whose torch is also the default build of its version, with the oldest and newest cards that it runs.
_PREBUILT_FOR_PLAIN_TORCH = (
    (Torch("2.9.0", (12, 8)), (7, 0), (12, 9)),
    (Torch("2.6.0", (12, 4)), (6, 0), (9, 0)),
)
# torch's default build is for CUDA 13 from 2.11 on. The whole extension has been compiled with 2.14.1.
_CUDA_13_TORCH = ">=2.11,<=2.14.1"
# The library imports these without declaring them.
_UNDECLARED = ("setuptools", "tokenizers>=0.19,<1")


class Route(NamedTuple):
    how: str
    """Ends the words "Installing ExLlamaV2 ..."."""
    packages: tuple[str, ...]


def wheel_name(torch: Torch, python: Version, processor: str) -> str | None:
    """The file of the makers' release that was built for exactly this torch and Python, if there is one."""
    release = torch.version.partition("+")[0]
    newest_python = (3, 12) if release == "2.4.0" else (3, 13)
    if processor != "x86_64" or not (3, 10) <= python <= newest_python:
        return None
    if torch.cuda is None or torch.cuda not in _PREBUILT.get(release, ()):
        return None
    tag = f"cp{python[0]}{python[1]}"
    return f"exllamav2-{VERSION}+cu{torch.cuda[0]}{torch.cuda[1]}.torch{release}-{tag}-{tag}-linux_x86_64.whl"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit())


def torch_suits(machine: Machine) -> bool:
    """Whether the installed torch is a CUDA build that this driver and these cards run."""
    torch, capabilities = machine.torch, machine.cards.capabilities
    if not torch or not torch.cuda or _numbers(torch.version) < (2, 4):
        return False
    if torch.cuda < (12, 8) and any(card >= (10, 0) for card in capabilities):
        return False  # Blackwell came with CUDA 12.8.
    if torch.cuda >= (12, 8) and _numbers(torch.version) >= (2, 8):
        oldest = (7, 5) if _numbers(torch.version) >= (2, 11) else (7, 0)
        if any(card < oldest for card in capabilities):
            return False
    return machine.cards.run_cuda(torch.cuda[0])


def _can_compile(machine: Machine) -> bool:
    return machine.has_cxx and machine.has_python_headers


def kernels_are_provided(machine: Machine) -> bool:
    """Whether what is installed has kernels for these cards, or all that it takes to compile them."""
    release, _, built_for = (machine.exllamav2 or "").partition("+")
    if release != VERSION or not machine.torch or not machine.torch.cuda or not torch_suits(machine):
        return False
    if built_for:
        return _numbers(built_for.partition(".torch")[2]) == _numbers(machine.torch.version)
    majors = [nvcc.version[0] for nvcc in (machine.pip_nvcc, machine.system_nvcc) if nvcc]
    return _can_compile(machine) and machine.torch.cuda[0] in majors


def _requirement(name: str, versions: str, unwanted: str | None) -> str:
    """pip takes `2.9.0+cpu` for `==2.9.0`, so an installed build that must go is excluded by name."""
    return f"{name}{versions},!={unwanted}" if unwanted and "+" in unwanted else f"{name}{versions}"


def _compiled(machine: Machine, how: str, *packages: str) -> Route:
    source = _requirement("exllamav2", f"=={VERSION}", machine.exllamav2)
    return Route(how, (source, *packages, *_UNDECLARED))


def _prebuilt(wheel: str, torch: str) -> Route:
    return Route("from its makers' wheel", (f"{_RELEASE}/{wheel}", torch, *_UNDECLARED))


def _keeping_torch(machine: Machine) -> list[Route]:
    torch = machine.torch
    if not torch or not torch.cuda or not torch_suits(machine):
        return []
    routes, same_torch = [], f"torch=={torch.version}"
    if wheel := wheel_name(torch, machine.python, machine.processor):
        routes.append(_prebuilt(wheel, same_torch))
    if _can_compile(machine) and torch.cuda[0] >= 13:
        compiler = f"cuda-toolkit[nvcc,cccl]=={torch.cuda[0]}.{torch.cuda[1]}.*"
        routes.append(_compiled(machine, "with nvcc from pip", same_torch, compiler))
    if _can_compile(machine) and machine.system_nvcc and machine.system_nvcc.version[0] == torch.cuda[0]:
        routes.append(_compiled(machine, "for this machine's nvcc", same_torch))
    return routes


def _with_new_torch(machine: Machine) -> list[Route]:
    cards, routes = machine.cards, []

    def torch(versions: str) -> str:
        return _requirement("torch", versions, machine.torch.version if machine.torch else None)

    if cards.run_cuda(13) and _can_compile(machine):
        # In one command, so that torch's own pin picks the compiler's version.
        routes.append(
            _compiled(machine, "with nvcc from pip", torch(_CUDA_13_TORCH), "cuda-toolkit[nvcc,cccl]")
        )
    if not cards.run_cuda(12) or machine.processor != "x86_64":
        return routes
    suitable = [
        build
        for build, oldest, newest in _PREBUILT_FOR_PLAIN_TORCH
        if all(oldest <= card <= newest for card in cards.capabilities)
    ]
    # Any driver of CUDA 12 runs them all, but one that is as new as the build is the safer match.
    matched = [build for build in suitable if build.cuda and build.cuda <= (cards.driver_cuda or (0, 0))]
    for build in matched[:1] or suitable[-1:]:
        if wheel := wheel_name(build, machine.python, machine.processor):
            routes.append(_prebuilt(wheel, torch(f"=={build.version}")))
    if _can_compile(machine) and machine.system_nvcc and machine.system_nvcc.version[0] == 12:
        has_pascal = any(card < (7, 0) for card in cards.capabilities)
        versions = ">=2.4,<2.8" if has_pascal else ">=2.8,<2.11"
        routes.append(_compiled(machine, "for this machine's nvcc", torch(versions)))
    return routes


def routes(machine: Machine) -> list[Route]:
    """Empty if ExLlamaV2 cannot be had here. A torch that can be used is never replaced first."""
    cards = machine.cards
    if not cards.gpus or any(card < OLDEST_CARD for card in cards.capabilities):
        return []
    return _keeping_torch(machine) or _with_new_torch(machine)


def why_no_route(machine: Machine) -> tuple[str, str]:
    """The cause and the remedy, for a machine that has no route."""
    cards = machine.cards
    if not cards.gpus:
        return "no NVIDIA GPU is visible", "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
    if any(card < OLDEST_CARD for card in cards.capabilities):
        return (
            "a card here is older than Pascal (compute capability 6.0)",
            "If there is a newer one, name only that in CUDA_VISIBLE_DEVICES.",
        )
    if not cards.run_cuda(12):
        return "the NVIDIA driver is too old for CUDA 12", "Update it to 525 or newer."
    if cards.run_cuda(13) and not _can_compile(machine):
        missing = "Python's headers are missing" if machine.has_cxx else "there is no C++ compiler"
        return (
            f"its kernels must be compiled here, and {missing}",
            "Install them: on Debian and Ubuntu, g++ and python3-dev.",
        )
    return (
        f"no prebuilt wheel suits these cards with Python {machine.python[0]}.{machine.python[1]} on "
        f"{machine.processor}, and they or the driver cannot use CUDA 13",
        "Use Python 3.10 to 3.13 on x86-64, or driver 580 or newer with only Turing or newer cards visible.",
    )
