from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from tilec.runtime.overlap import Footprint, overlaps, overlaps_itself

axes = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3)
footprints = st.builds(
    lambda axes, size: Footprint(tuple(n for n, _ in axes), tuple(s * size for _, s in axes), size),
    axes,
    st.sampled_from([1, 2, 4]),
)


def bytes_of(footprint, start=0):
    indices = product(*map(range, footprint.shape))
    firsts = [start + sum(i * stride for i, stride in zip(index, footprint.strides)) for index in indices]
    return [first + byte for first in firsts for byte in range(footprint.itemsize)]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(footprints, footprints, st.integers(-40, 40))
def test_overlap_is_exact(first, second, distance):
    assert overlaps(first, second, distance) == bool(set(bytes_of(first)) & set(bytes_of(second, distance)))
    assert overlaps_itself(first) == (len(set(bytes_of(first))) < len(bytes_of(first)))
