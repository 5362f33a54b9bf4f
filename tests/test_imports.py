"""Imports go one way, and only a backend knows its library."""

import ast
import graphlib
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
MAPPED = ("backends", "paged_kv", "shaders")
# A part may import only from rows above its own. "" is `baracuda` itself, the public API.
LAYERS = [
    ("errors", "arithmetic"),
    ("dtypes",),
    ("backends", "shaders", "expr"),
    ("layouts", "kernel"),
    ("masks", "quantized"),
    ("ops",),
    ("paged_kv", "reference"),
    ("",),
    ("conformance", "integrations", "models"),
    ("cli",),
    ("__main__",),
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
OWNERS = {
    "cupy": "backends/cuda/",
    "cuda": "backends/cuda/",
    "wgpu": "backends/webgpu/",
    "torch": "baracuda/integrations/",
    "transformers": "baracuda/integrations/",
    "vllm": "baracuda/integrations/vllm/",
}


def imports(*folders):
    """Each file's path, with the full name of each thing that it imports."""
    for path in (path.relative_to(ROOT) for folder in folders for path in (ROOT / folder).rglob("*.py")):
        package = ".".join((Path("baracuda", path) if path.parts[0] in MAPPED else path).parent.parts)
        for node in ast.walk(ast.parse((ROOT / path).read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path.as_posix(), alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((path.as_posix(), [*module.split("."), alias.name]) for alias in node.names)


SOURCE = list(imports("baracuda", *MAPPED))


def part_of(path):
    return path.removeprefix("baracuda/").split("/")[0].removesuffix(".py").replace("__init__", "")


def test_no_mapped_folder_is_imported_by_its_bare_name():
    """That works in a checkout and passes mypy, but fails once installed."""
    everything = [*SOURCE, *imports("benchmarks", "examples", "tests")]
    assert [(path, name) for path, name in everything if name[0] in MAPPED] == []


def test_imports_go_one_way():
    edges = {(path, "".join(name[1:2])) for path, name in SOURCE if name[0] == "baracuda"}
    crossing = [(path, part) for path, part in edges if part != part_of(path)]
    assert len(crossing) > 100
    assert [(path, part) for path, part in crossing if DEPTH.get(part, DEPTH[""]) >= DEPTH[part_of(path)]] == []


def test_each_library_is_imported_in_one_place():
    assert [(path, name) for path, name in SOURCE if not path.startswith(OWNERS.get(name[0], ""))] == []


def test_importing_opens_no_device_and_loads_no_optional_library():
    script = "import sys, baracuda, baracuda.cli, baracuda.models; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert not loaded & {*OWNERS, *MAPPED, "huggingface_hub", "safetensors", "tokenizers"}


def test_no_modules_import_each_other():
    """Imports inside functions and for type checking count too."""

    def module_of(path):
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        return name if name.startswith("baracuda") else f"baracuda.{name}"

    graph = {module_of(path): set() for path, _ in SOURCE}
    files = [path.relative_to(ROOT).as_posix() for top in ("baracuda", *MAPPED) for path in (ROOT / top).rglob("*.py")]
    modules = set(map(module_of, files))
    for path, name in SOURCE:
        # `from package import thing` needs the module `thing` if there is one, and else the package.
        graph[module_of(path)].update([x for x in (".".join(name), ".".join(name[:-1])) if x in modules][:1])
    assert sum(map(len, graph.values())) > 500
    graphlib.TopologicalSorter(graph).prepare()
