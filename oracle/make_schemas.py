#!/usr/bin/env python3
"""Writes tests/fixtures/text/schemas.json: typical schemas as pydantic and zod write them, each with a valid value.

The MCP SDKs describe their tools through those two. The zod half runs in Node, with packages in a temporary folder.
"""

import json
import shutil
import subprocess
import tempfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import AnyUrl, BaseModel, ConfigDict, Field

ORACLE = Path(__file__).parent
NODE_PACKAGES = ["zod@4.6.7", "zod-to-json-schema@3.25.2"]


class Colour(Enum):
    RED = "red"
    GREEN = "vert pré"


class Priority(IntEnum):
    LOW = 1
    HIGH = 10


class Event(BaseModel):
    id: UUID
    day: date
    starts: datetime
    reminder: time | None = None
    lasts: timedelta
    link: AnyUrl
    host: IPv4Address | IPv6Address


class Limits(BaseModel):
    model_config = ConfigDict(extra="forbid")
    offset: int = Field(ge=-(2**63), le=2**63 - 1)
    size: int = Field(gt=0, lt=2**64, multiple_of=512)
    share: float = Field(gt=0, le=1)
    price: Decimal
    code: str = Field(pattern=r"^[A-Z]{2}-\d{3,5}$")
    title: str = Field(min_length=2, max_length=100_000)
    colour: Colour = Colour.RED
    priority: Priority


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: list[str] = []


class Household(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1, max_length=3)
    position: tuple[float, float]
    stock: dict[Colour, int]
    notes: dict[str, Any] | None = None


class Folder(BaseModel):
    name: str
    children: list["Folder"] = []


def pydantic_cases() -> dict[str, dict[str, Any]]:
    event = {
        "id": "0b0e3f6c-5d1a-4c7e-9f2b-8a6d4e1c3b57",
        "day": "2024-02-29",
        "starts": "2024-02-29T09:30:00.25+01:00",
        "reminder": None,
        "lasts": "PT1H30M",
        "link": "https://example.org/a%20b?c=d#e",
        "host": "2001:db8::7",
    }
    limits = {
        "offset": -(2**63),
        "size": 2**64 - 512,
        "share": 0.001,
        "price": 19.9,
        "code": "FR-2500",
        "title": "Besançon",
        "colour": "vert pré",
        "priority": 10,
    }
    household = {
        "pets": [{"tricks": ["sit"], "kind": "dog"}, {"kind": "cat", "lives": 7}],
        "position": [47.24, 6.02],
        "stock": {"vert pré": 2, "red": 0},
        "notes": {"a": [None, {"b": True}]},
    }
    folder = {"children": [{"name": "src", "children": [{"name": "lib"}]}], "name": "/"}
    examples: list[tuple[type[BaseModel], dict[str, Any]]] = [
        (Event, event),
        (Limits, limits),
        (Household, household),
        (Folder, folder),
    ]
    for model, value in examples:
        model.model_validate(value)
    return {f"pydantic {model.__name__}": {"schema": model.model_json_schema(), "value": it} for model, it in examples}


def zod_cases() -> dict[str, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ORACLE / "schemas.mjs", folder)
        subprocess.run(["npm", "install", "--silent", "--prefix", folder, *NODE_PACKAGES], check=True)
        printed = subprocess.run(["node", "schemas.mjs"], cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    cases: dict[str, dict[str, Any]] = json.loads(printed)
    return cases


def main() -> None:
    cases = pydantic_cases() | zod_cases()
    lines = [f"{json.dumps(name)}: {json.dumps(case, ensure_ascii=False)}" for name, case in cases.items()]
    (ORACLE.parent / "tests/fixtures/text/schemas.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
