"""Every live kernel of this process, by the token that names it in Dynamo's graphs."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

KERNELS: WeakValueDictionary[str, Any] = WeakValueDictionary()
