"""One command or function, run for each of many items. docs/map.md is the manual."""
