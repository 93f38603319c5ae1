"""Prints finished plans as a CuTe DSL module, one call of a function of the `device` library for each operation.

    module        the whole file: kernels, device library, entry points
    kernel        one launch's kernel: its shared memory and its roles
    host_function the function that makes its tensor maps and launches it
    printer       a block of operations, and the text of their operands
    operations/   how each operation is spelled
    names         what a value is called; `renaming` then uses a name again when its value is dead
    device/       the functions that those spellings call; `library` copies the ones in use into the module

To add an operation, write its function in `device/`, and register its spelling in `operations/`.
"""
