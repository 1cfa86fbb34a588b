"""Lists what programs can come to depend on, beside the .proto files: one fact on each line.

    ./run exec python tests/system/public_names.py

At a release, that adds the new ones to api/baseline.txt. It removes none.
"""

import inspect
import json
import re
import subprocess
import tempfile
from pathlib import Path

import fitd
import stored
from harness import BIN, ROOT

BASELINE = ROOT / "api/baseline.txt"
HEADER = ROOT / "clients/c/include/fitd.h"


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def parameters(name, function):
    yield f"python {name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if unpacked := re.fullmatch(r"Unpack\[(.*)\]", str(each.annotation)):
            options = eval(unpacked[1], function.__globals__)
            yield from (f"python {name}({option}=)" for option in options.__annotations__)
        elif each.name != "self" and each.kind != each.VAR_KEYWORD:
            default = "" if each.default is each.empty else f"={each.default!r}"
            where = "" if each.kind == each.KEYWORD_ONLY else f" at {place}"
            yield f"python {name}({each.name}{default}){where}"


def python_names():
    for name in fitd.__all__:
        item = getattr(fitd, name)
        if inspect.isfunction(item):
            yield from parameters(name, item)
            continue
        members = {*vars(item), *re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(item))}
        members |= set(inspect.get_annotations(item))
        for member in members:
            if member.startswith("_"):
                continue
            if inspect.isfunction(method := getattr(item, member, None)):
                yield from parameters(f"{name}.{member}", method)
            else:
                yield f"python {name}.{member}"


def c_names(scratch):
    """Prototypes, the values of constants, and where fields lie."""
    header = re.sub(r"/\*.*?\*/", "", HEADER.read_text(), flags=re.DOTALL)
    macros = re.findall(r"#define (FITD_\w+)\(", header)
    constants = re.findall(r"(FITD_\w+)(?: = | \(?-?\d)", header)
    prints = [f'printf("c {name} = %d\\n", (int){name});' for name in constants]
    for body, struct in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, re.DOTALL):
        plain = re.sub(r"\(\*(\w+)\)\(.*?\)", r"\1", body)
        for field in re.findall(r"(\w+)(?:\[\w+\])?[,;]", plain):
            place = f"sizeof((({struct} *)0)->{field}), offsetof({struct}, {field})"
            prints.append(f'printf("c {struct}.{field}: %zu bytes at %zu\\n", {place});')
    # Programs step through arrays of these.
    for struct in "tensor", "bytes", "names", "skipped", "metric", "class_weight":
        prints.append(f'printf("c fitd_{struct}: %zu bytes\\n", sizeof(fitd_{struct}));')
    program = f'#include <stdio.h>\n#include "{HEADER}"\nint main(void) {{ {"".join(prints)} }}'
    output_of("gcc", "-aux-info", "prototypes", "-x", "c", "-", input=program, cwd=scratch)
    yield from output_of(scratch / "a.out").splitlines()
    yield from (f"c {macro}()" for macro in macros)
    prototypes = re.findall(r"fitd\.h:.* extern (.*);", (scratch / "prototypes").read_text())
    yield from (f"c {prototype}" for prototype in prototypes)


def options_in(*command):
    return set(
        re.findall(r"(?<![\w-])--?[a-z][\w-]*", output_of(BIN / command[0], *command[1:], "--help"))
    )


def command_line_names():
    for command in ("fitd",), ("fitd", "token"):
        yield from (" ".join([*command, option]) for option in options_in(*command))
    usage = output_of(BIN / "fitctl", "--help")
    shared = set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", usage, re.MULTILINE))
    yield from (f"fitctl {option}" for option in shared)
    for command in re.findall(r"^  ([a-z]+)  +[A-Z]", usage, re.MULTILINE):
        yield f"fitctl {command}"
        yield from (f"fitctl {command} {o}" for o in options_in("fitctl", command) - shared)


def output_names(scratch):
    """The keys of `fitctl --json`."""
    server, contents = stored.open_copy(stored.STORED / "1", scratch)
    with server:
        job = contents["finished"]["job"]
        for command in "jobs", "models", "datasets", "published", "status", f"logs {job}":
            words = [*command.split(), "--json", "--server", server.address]
            for line in output_of(BIN / "fitctl", *words).splitlines():
                paths = stored.keys(json.loads(line), f"fitctl {words[0]} --json: ")
                yield from (p.strip() for p in paths if not re.search("/(logs|metrics)/", p))


def metric_names():
    """From their table, since a server shows a metric with a label only once it has a value."""
    table = (ROOT / "server/monitor/metrics.h").read_text()
    for kind, name, label in re.findall(r'X\(\w+, (\w+), "(\w+)",[\s\\]+(?:NULL|"(\w+)")', table):
        yield f"metric {name}{{{label}}}: {kind.lower()}"


def present():
    with tempfile.TemporaryDirectory() as scratch:
        return {
            *python_names(),
            *command_line_names(),
            *metric_names(),
            *c_names(Path(scratch)),
            *output_names(Path(scratch)),
        }


def released():
    return set(BASELINE.read_text().splitlines())


if __name__ == "__main__":
    BASELINE.write_text("".join(f"{line}\n" for line in sorted(released() | present())))
