from importlib import metadata

project, release = "voxgrove", metadata.version("voxgrove")
author = copyright = "The voxgrove developers"

extensions = ["myst_parser", "numpydoc", "sphinx.ext.autosummary", "sphinx_gallery.gen_gallery"]
templates_path = ["_templates"]
exclude_patterns = ["_templates"]
default_role = "literal"
myst_heading_anchors = 3

suppress_warnings = ["ref.ref"]  # inherited docstrings link to scikit-learn's user guide
toc_object_entries_show_parents = "hide"
autodoc_typehints = "none"
numpydoc_show_class_members = False
maximum_signature_line_length = 100
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "ignore_pattern": r"_study\.py",  # these scripts need real data
    "within_subsection_order": "FileNameSortKey",
    "abort_on_example_error": True,
    "write_computation_times": False,
    "download_all_examples": False,
}

html_theme, html_title = "pydata_sphinx_theme", "voxgrove"
html_show_sourcelink = False
html_sidebars = {"index": []}
