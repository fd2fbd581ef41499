"""Finds and packs the user's packages and modules, and builds the tasks that install them."""
