"""Captures what a call would see locally, so that an evaluator can be brought to the same state.

Everything that has attributes of its own is a **holder**: a namespace, a function, a closure cell, a class.
Each attribute is a **variable**, and each content that a variable has had is a **value**, pickled by itself
into **chunks**. A **snapshot** is the value of every variable that a call can reach. All of these are
numbered, so an evaluator is sent only what it lacks, and sets only the variables that have changed.
"""
