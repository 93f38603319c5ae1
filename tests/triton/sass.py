"""Finds, in Hopper's machine code, an instruction that overwrites an operand of a wgmma that is still in flight."""

import re

_WRITES_NO_REGISTER = ("ST", "ISETP", "FSETP", "R2UR", "R2P", "RED", "WARPSYNC", "BAR")


def overwritten_operand(sass):
    """The first such instruction, or None. It follows the code in order, and goes round each loop twice."""
    lines = [line.rpartition("\t")[2].strip() for line in sass.splitlines()]
    labels = {line[:-1]: position for position, line in enumerate(lines) if line.endswith(":")}
    groups, repeated, position = [set()], set(), 0  # the last group of wgmmas is not yet committed
    while position < len(lines) and not lines[position].startswith("EXIT"):
        line = re.sub(r"^@\S+ ", "", lines[position])
        branch = re.match(r"BRA.* (LBB\d+)", line)
        if branch and labels.get(branch[1], position) < position and position not in repeated:
            repeated.add(position)
            position = labels[branch[1]]
        elif wgmma := re.match(r"[HQ]GMMA\S* R\d+, (?:R(\d+))?", line):
            groups[-1] |= _registers(wgmma[1], 4) if wgmma[1] else set()
            groups += [set()] if "gsb0" in line else []
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", line):
            groups = groups[-int(wait[1], 16) - 1 :]
        elif _written(line) & set().union(*groups):
            return line
        position += 1
    return None


def _written(line):
    found = re.match(r"(\S+) (?:P\w+, )?R(\d+)", line)
    if not found or found[1].startswith(_WRITES_NO_REGISTER):
        return set()
    count = 4 if re.search(r"\.128|88\.4", found[1]) else 2 if re.search(r"\.64|88\.2|WIDE", found[1]) else 1
    return _registers(found[2], count)


def _registers(first, count):
    return set(range(int(first), int(first) + count))
