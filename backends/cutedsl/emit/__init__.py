"""Prints finished plans as a CuTe DSL module, one call of a function of the `device` library for each operation."""
