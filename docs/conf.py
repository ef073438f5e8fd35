"""The Sphinx configuration. `make docs` builds the site."""

import itnet

project, release = "itnet", itnet.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
html_theme, html_title = "furo", "itnet"
html_show_copyright = False

default_role = "literal"  # docstrings mark code with single backticks
smartquotes = False  # docstrings quote string values
myst_heading_anchors = 3
autodoc_typehints = "none"  # the docstrings give types with their shapes
autodoc_member_order = "bysource"
numpydoc_show_class_members = False
numpydoc_attributes_as_param_list = True
