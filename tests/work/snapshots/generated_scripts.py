"""Writes scripts that submit calls while they change what those calls use.

Run with `executor`, a script prints what an Executor gives. Run with `reference`, it prints what plain calls
give if they only read, and what a process pool of one worker gives if they write.
"""

import random
import textwrap

PRELUDE = """
import concurrent.futures, dataclasses, functools, json, multiprocessing, sys, zlib
import numpy

def look(value):
    if isinstance(value, numpy.ndarray):
        return [len(value), float(value.sum())]
    if isinstance(value, bytes | bytearray):
        return [len(value), zlib.crc32(value)]
    if isinstance(value, dict):
        return {key: look(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [len(value), *map(look, value[-4:])]
    return look(vars(value)) if isinstance(value, Box) else value

@dataclasses.dataclass
class Box:
    content: object

def bind(name, value):
    globals()[name] = value
"""

ENDING = """
def plainly(function, *arguments):
    future = concurrent.futures.Future()
    future.set_result(function(*arguments))
    return future

if sys.argv[1] == "executor":
    from reef_azbatch import Executor
    pool = Executor(1 if WRITING else 2)
else:
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
with pool:
    submit = plainly if sys.argv[1] == "reference" and not WRITING else pool.submit
    submit(int).result()
    futures = [future for case in CASES for future in case(submit)]
    print(json.dumps([[name, future.result()] for name, future in futures]))
"""

SIZES = (1, 40, 9_000, 70_000, 300_000)
# How to make a value of `size` from `n`, and how to change it in place.
KINDS = {
    "number": ("{n}", None),
    "bytes": ("bytes([{n} % 256]) * {size}", None),
    "bytearray": ("bytearray([{n} % 256]) * {size}", "{name}[0] = ({name}[0] + 1) % 256"),
    "list": ("[{n}] * ({size} // 8 + 1)", "{name}.append({n})"),
    "dict": ("{{'n': {n}, 'ballast': bytes({size})}}", "{name}['n'] += 1"),
    "array": ("numpy.full({size}, {n}.0)", "{name}[0] += 1"),
    "box": ("Box([{n}, numpy.zeros({size})])", "{name}.content[0] += 1"),
}


class Case:
    """Some globals, a closure and a class; functions that use them; and what the driver does."""

    def __init__(self, rng, number, writing):
        self.rng, self.writing, self.id = rng, writing, number
        self.kinds = {f"g{number}_{n}": rng.choice(list(KINDS)) for n in range(rng.randint(2, 4))}
        self.globals = list(self.kinds)
        self.lines = [f"{name} = {self.fresh(name)}" for name in self.globals]
        self.shared = set()
        for name in rng.sample(self.globals, 2):
            if KINDS[self.kinds[name]][1] and rng.random() < 0.5:
                self.add_alias(name)
        self.add_closure_and_class()
        self.calls = [f"peek{number}, 0", *([f"poke{number}, 0"] if writing else [])]
        for index in range(5):
            self.add_callable(f"f{number}_{index}")
        steps = [self.step() for _ in range(30)]
        self.lines += [f"def case{number}(submit):", f"    global {', '.join(self.globals)}", indent(steps)]

    def fresh(self, name):
        return KINDS[self.kinds[name]][0].format(n=self.rng.randrange(10**6), size=self.rng.choice(SIZES))

    def change(self, name):
        in_place = KINDS[self.kinds[name]][1]
        if in_place and self.rng.random() < 0.7:
            return in_place.format(name=name, n=self.rng.randrange(10**6))
        return f"{name} = {self.fresh(name)}"

    def add_alias(self, name):
        alias = f"{name}_alias"
        whole = self.rng.random() < 0.5
        self.lines.append(f"{alias} = {name}" if whole else f"{alias} = {{'inner': [{name}]}}")
        self.globals.append(alias)
        place = alias if whole else f"{alias}['inner'][0]"
        self.kinds[place] = self.kinds[name]
        self.shared |= {name, place}

    def add_closure_and_class(self):
        n, attribute = self.id, f"Settings{self.id}.value"
        self.kinds["held"], self.kinds[attribute] = self.rng.choices(list(KINDS), k=2)
        self.lines += [
            f"def make{n}(held):",
            "    def peek(x): return x, look(held)",
            f"    def poke(x):\n        nonlocal held\n        {self.change('held')}",
            "    return peek, poke",
            f"closure{n} = make{n}({self.fresh('held')})",
            f"def peek{n}(x): return closure{n}[0](x)",
            f"def poke{n}(x): return closure{n}[1](x)",
            f"class Settings{n}:\n    value = {self.fresh(attribute)}",
        ]
        del self.kinds["held"]

    def add_callable(self, name):
        rng, places = self.rng, list(self.kinds)
        body = [f"global {', '.join(self.globals)}"]
        body += [self.change(rng.choice(places))] if self.writing and rng.random() < 0.6 else []
        body += [f"return x, [{', '.join(f'look({place})' for place in rng.sample(places, 2))}]"]
        form = rng.choice(["function", "nested", "partial", "method", "classmethod", "argument", "lambda"])
        if form in ("method", "classmethod", "argument"):
            decorator = "    @classmethod\n" if form == "classmethod" else ""
            self.lines += [f"class {name}(Box):\n{decorator}    def run(self, x):", indent([indent(body)])]
            self.lines += [f"def {name}_apply(item): return item.run(look(item))"]
            call = f"{name}_apply, {name}(3)" if form == "argument" else f"{name}([1]).run, 2"
        else:
            self.lines += [f"def {name}(x):", indent(body), f"def {name}_outer(x): return {name}(x + 1)"]
            local = f"(lambda: {name}(look({rng.choice(places)}))),"  # A process pool cannot pickle it.
            call = {
                "nested": f"{name}_outer, 4",
                "partial": f"functools.partial({name}, 5),",
                "lambda": None if self.writing else local,
            }.get(form) or f"{name}, 6"
        self.calls.append(call)

    def step(self):
        rng = self.rng
        if rng.random() < 0.6:
            call = rng.choice(self.calls)
            return f"yield {call!r}, submit({call})"
        if not self.writing:
            return rng.choice([f"poke{self.id}(0)", *map(self.change, self.kinds)])
        # A forked worker sees no later change, so the reference is handed each, as an executor should be.
        if name := rng.choice(
            [None, *(name for name in sorted(self.kinds.keys() - self.shared) if "." not in name)]
        ):
            told = f"if sys.argv[1] == 'reference': submit(bind, {name!r}, {name}).result()"
            return f"{name} = {self.fresh(name)}\n{told}"
        return "pass"


def indent(lines):
    return textwrap.indent("\n".join(lines), "    ")


def script(seed, cases, *, writing):
    rng = random.Random(seed)
    bodies = ["\n".join(Case(rng, number, writing).lines) for number in range(cases)]
    names = ", ".join(f"case{number}" for number in range(cases))
    return "\n".join([PRELUDE, *bodies, f"WRITING, CASES = {writing}, [{names}]", ENDING])
