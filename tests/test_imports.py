"""No module imports itself in a circle, not even within a function or for type checking, which `lint-imports` skips."""

import grimp

# The circles that are left, by the modules in them. Break one and take it out; add none.
KNOWN = {
    "budgets": "dialect dials early_exit mechanisms request rules servers spellings",
    "datasets": "problems",
    "grading": "base choice exact json_values kinds math.algebra math.kind",
    "engine": "config models",
    "views": "charts charts.drawing charts.kinds charts.panels",
}


def test_there_is_no_new_import_circle():
    graph = grimp.build_graph("thinklab", cache_dir=None)
    circling = {
        module
        for module in graph.modules
        if graph.find_upstream_modules(module) & graph.find_downstream_modules(module)
    }
    assert circling == {f"thinklab.{package}.{name}" for package, names in KNOWN.items() for name in names.split()}
