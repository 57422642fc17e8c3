"""The layout that docs/contributing.md describes."""

import ast
import re
from graphlib import TopologicalSorter

from helpers import ROOT, options_in

PACKAGE = ROOT / "cl_sweep"
# Imports point down this list.
PARTS = [
    "__main__",
    "__init__",
    "api",
    "cli",
    "report",
    "sweep",
    "train",
    "compose",
    "plugins",
    "replay",
    "methods",
    "model",
    "data",
    "store",
    "config",
]


def imports():
    """Each module's imports from the package, with those inside functions and those for type checking."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    graph = {}
    for module, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        names = [
            (f"{node.module}.{alias.name}", node.module, f"{node.module}.__init__")
            for node in nodes
            for alias in node.names
        ]
        graph[module] = {next(filter(paths.__contains__, choices), None) for choices in names} - {None}
    return graph


def level(module):
    part = module.split(".")[1]
    return PARTS.index(part) if part in PARTS else len(PARTS)


def test_there_is_no_import_cycle_and_imports_point_down():
    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)
    assert [
        (module, other) for module, others in graph.items() for other in others if level(other) < level(module)
    ] == []


def test_the_loop_and_the_general_tables_name_no_method():
    names = options_in("method") - {"end", "steps", "none", "random"}
    files = [PACKAGE / "train" / f"{name}.py" for name in ("loop", "progress", "result", "attempt", "checkpoint")]
    know_methods = {"clock_study.py", "logged_runs.py", "timing"}
    files += [path for path in (PACKAGE / "report").rglob("*.py") if not know_methods & {*path.parts}]
    for path in files:
        texts = [node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)]
        assert not names & set(texts), path


def test_every_link_in_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in {re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings}, (
                    page,
                    anchor,
                )
