from pathlib import Path

from packaging.requirements import Requirement

from common.flags import tomllib

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def versions(lines, operator):
    """Each name's version under `operator`, or None."""
    return {
        requirement.name: next((each.version for each in requirement.specifier if each.operator == operator), None)
        for requirement in (Requirement(line) for line in lines if not line.startswith("#"))
    }


def test_the_oldest_environment_pins_every_lower_bound_that_users_get():
    extras = dict(PROJECT["optional-dependencies"])
    triton = [line for line in extras.pop("dev") if Requirement(line).name == "triton"]  # users get it with torch
    declared = [*PROJECT["dependencies"], *(line for lines in extras.values() for line in lines), *triton]
    pinned = (ROOT / "tests" / "constraints-oldest.txt").read_text().splitlines()
    assert versions(pinned, "==") == versions(declared, ">=")
