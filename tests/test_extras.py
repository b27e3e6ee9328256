import sys
import tomllib
from pathlib import Path

import pytest

from outrider import InputError, extras
from outrider.system import command_line

DECLARED = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", sorted(DECLARED.keys() - {"dev"}))
@pytest.mark.parametrize(
    ("installer", "has_pip", "start"),
    [
        ("pip", True, [sys.executable, "-m", "pip", "install"]),
        ("pip", False, ["pip", "--python", sys.executable, "install"]),
        ("uv", False, ["uv", "pip", "install", "--python", sys.executable]),
    ],
)
def test_the_advice_installs_the_extras_packages_into_this_python(
    tmp_path, monkeypatch, extra, installer, has_pip, start
):
    record = tmp_path / "outrider-1.0.dist-info"
    record.mkdir()
    (record / "INSTALLER").write_text(f"{installer}\n")
    lines = [f'Requires-Dist: {each}; extra == "{name}"' for name, listed in DECLARED.items() for each in listed]
    (record / "METADATA").write_text("\n".join(["Name: outrider", "Version: 1.0", "Requires-Dist: numpy", *lines]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(extras, "find_spec", lambda name: object() if name == "pip" and has_pip else None)
    with pytest.raises(InputError, match=f"^The job needs .* the `{extra}` extra") as refused:
        extras.require_extra(extra, "The job")
    assert str(refused.value).partition("extra: ")[2] == command_line([*start, *DECLARED[extra]])
