"""Device functions that emitted modules are built from.

tilec never imports these: `library` copies the definitions that a module needs into its text, so that
it runs without tilec. They run while CuTe DSL traces a kernel, and so unroll over a thread's registers.
"""
