"""How large a program may be. Each limit turns a compile that would seem to hang into an error."""

FILE_BYTES = 512 * 1024
SYNTAX_DEPTH = 100  # statements and expressions inside one another
NESTED_BLOCKS = 20  # run-time loops and branches inside one another, helpers included
NESTED_CALLS = 24
IMPORT_DEPTH = 20  # .tile files that import one another
EXPANSIONS = 4096  # unrolled iterations and inlined calls in one kernel, and the items of one list
OPERATIONS = 50_000  # in one kernel, after unrolling and inlining
LIST_ITEMS = 1_000_000  # compared, copied or passed on in one kernel, at any depth
CONSTANT_BITS = 1000  # of an integer at compile time, so that it converts to a float
TILE_ELEMENTS = 65_536  # over the axes of one tile whose sizes the source fixes

# A loop between literal bounds is unrolled up to this many iterations, and is a run-time loop above.
LITERAL_UNROLL = 8
