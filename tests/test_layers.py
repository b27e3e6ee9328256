"""A folder imports only those above it, whether at the top of a file, inside a function or for its types."""

import ast
import re
from pathlib import Path

import pytest

import outrider

PACKAGE = Path(outrider.__file__).parent
# Names that share a line may not import each other.
LAYERS = [
    "_core errors system",
    "extras machine progress",
    "checkpoints",
    "text",
    "graph",
    "backends",
    "cache",
    "models",
    "parallel",
    "drafters",
    "pte",
    "engine",
    "chat",
    "server training bench export llm",
    "inspection",
    "cli",
    "__init__ __main__",
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}


def imported(source: str) -> set[str]:
    """The package's top-level names that the source imports, or spells out for `import_module`."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import hides its layer"
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            modules.append(node.value)
    names = {found[1] for module in modules if (found := re.fullmatch(r"outrider\.(\w+)[\w.]*", module))}
    return {name if name in RANKS else "__init__" for name in names}


def violations(layer: str, source: str) -> set[str]:
    return {name for name in imported(source) if name != layer and RANKS[name] >= RANKS[layer]}


def test_every_file_imports_only_the_layers_above_its_own():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    found = {str(p): violations(p.parts[0].removesuffix(".py"), (PACKAGE / p).read_text("utf-8")) for p in paths}
    assert len(found) > 100
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from outrider.engine.driver import Driver",
        "from outrider import engine",
        "from outrider import LLM",
        "def late():\n    import outrider.engine.loading",
        "if TYPE_CHECKING:\n    from outrider.engine import driver",
        "import_module('outrider.engine.driver')",
        "import_module(f'outrider.engine.{name}')",
    ],
)
def test_each_way_of_importing_downwards_is_seen(source):
    assert violations("pte", source)
