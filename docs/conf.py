"""Sphinx's settings. The examples run at every build."""

import inspect
from typing import Any

import ntkspec

project = "ntkspec"
release = ntkspec.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_timeout = 600
nb_execution_raise_on_error = True
nb_merge_streams = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"members": True}
napoleon_use_ivar = True
default_role = "literal"


def _require_docstrings(app: Any) -> None:
    for name in ntkspec.__all__:
        item = getattr(ntkspec, name)
        members = vars(item) if inspect.isclass(item) else {}
        routines = {key: getattr(item, key) for key in members if not key.startswith("_")}
        for key, member in {name: item, **routines}.items():
            if (callable(member) or isinstance(member, property)) and not inspect.getdoc(member):
                raise ValueError(f"the public name {key} has no docstring")


def setup(app: Any) -> None:
    app.connect("builder-inited", _require_docstrings)


napoleon_custom_sections = [
    (title, "params_style")
    for title in ("Stopping and watching", "The loss and its cures", "The network", "The machine")
]
