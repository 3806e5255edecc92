"""Sphinx's settings for docs/make_site.py."""

project = html_title = "c10dplug"
extensions = ["myst_parser"]
myst_heading_anchors = 4
nitpicky = True
smartquotes = False  # They would turn the dashes of a flag into one.

html_theme = "furo"
html_extra_path = ["../backends.html"]
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
html_copy_source = html_show_copyright = html_use_index = False
