"""The web page: set a run up, watch it, and try its model. docs/web.md is the manual."""
