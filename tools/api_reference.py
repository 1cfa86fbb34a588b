"""Usage: api_reference.py PAGE [--check]

Writes the API's reference from the comments of api/fitd/v1, or checks that the page is current.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

API = Path(__file__).resolve().parent.parent / "api"
HEAD = """\
# API reference

<!-- Generated from api/fitd/v1 by `./run format`. -->

The package is `fitd.v1`. [The gRPC API](api.md) shows how to call it, and lists the errors.
"""
# The numbers of the fields of a FileDescriptorProto and its parts, by which comments are filed.
MESSAGES, ENUMS, SERVICES, MEMBERS, ONEOFS = 4, 5, 6, 2, 8

Descriptor = dict[str, Any]


def link(name: str) -> str:
    short = name.removeprefix(".fitd.v1.")
    return f"`{name[1:]}`" if short == name else f"[{short}](#{short.lower()})"


def type_of(field: Descriptor, message: Descriptor) -> str:
    name = field.get("typeName", "")
    for entry in message.get("nestedType", []):
        if name.endswith(f".{entry['name']}") and entry.get("options", {}).get("mapEntry"):
            return "map of {} to {}".format(*(type_of(part, {}) for part in entry["field"]))
    single = link(name) if name else field["type"].removeprefix("TYPE_").lower()
    return f"repeated {single}" if field["label"] == "LABEL_REPEATED" else single


def describe(file: Descriptor) -> Iterator[str]:
    places = file["sourceCodeInfo"]["location"]
    comments = {tuple(place.get("path", [])): place.get("leadingComments", "") for place in places}

    def comment(*path: int) -> str:
        return " ".join(comments.get(path, "").split())

    def section(name: str, text: str, columns: str, rows: list[list[str]]) -> str:
        cells = [columns.split(), ["---"] * len(columns.split()), *rows] if rows else []
        lines = (
            "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in cells
        )
        body = "\n\n".join(filter(None, [text, "\n".join(lines)]))
        return f"### {name}\n\n{body or 'It has no fields.'}\n"

    yield f"## {file['name']}\n"
    for i, service in enumerate(file.get("service", [])):
        rows = [
            [
                f"`{call['name']}`",
                "stream of " * call.get("clientStreaming", False) + link(call["inputType"]),
                "stream of " * call.get("serverStreaming", False) + link(call["outputType"]),
                comment(SERVICES, i, MEMBERS, k),
            ]
            for k, call in enumerate(service["method"])
        ]
        yield section(service["name"], comment(SERVICES, i), "Call Request Response Meaning", rows)
    for i, message in enumerate(file.get("messageType", [])):
        rows = []
        groups = [field.get("oneofIndex") for field in message.get("field", [])]
        for k, (field, group) in enumerate(zip(message.get("field", []), groups, strict=True)):
            kind, text = type_of(field, message), comment(MESSAGES, i, MEMBERS, k)
            if group is not None:
                alone = groups.count(group) == 1
                kind += (
                    ", optional" if alone else f", one of `{message['oneofDecl'][group]['name']}`"
                )
                text = f"{comment(MESSAGES, i, ONEOFS, group)} {text}".strip()
            rows.append([f"`{field['name']}`", kind, text])
        yield section(message["name"], comment(MESSAGES, i), "Field Type Meaning", rows)
    for i, enum in enumerate(file.get("enumType", [])):
        values = enumerate(enum["value"])
        rows = [[f"`{value['name']}`", comment(ENUMS, i, MEMBERS, k)] for k, value in values]
        yield section(enum["name"], comment(ENUMS, i), "Value Meaning", rows)


def main(page: str, check: str = "") -> None:
    image = json.loads(subprocess.check_output(["buf", "build", API, "--output", "-#format=json"]))
    files = [file for file in image["file"] if file["name"].startswith("fitd/")]
    parts = (part for file in sorted(files, key=lambda f: f["name"]) for part in describe(file))
    text = re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", "\n".join([HEAD, *parts]))
    if not check:
        Path(page).write_text(text)
    elif Path(page).read_text() != text:
        sys.exit(f"{page} is out of date: run ./run format api")


if __name__ == "__main__":
    main(*sys.argv[1:])
