"""docs/api.md lists every public name with the signature that it has, and no other name."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import sparsetile

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
OPTIONAL = ("diffusers", "transformers")


def documented():
    """For each heading that is a module's name, the code that starts each item of its lists."""
    modules = {}
    for part in re.split(r"^## ", PAGE.read_text(), flags=re.MULTILINE):
        if heading := re.match(r"`([\w.]+)`\n", part):
            modules[heading[1]] = [" ".join(item.split()) for item in re.findall(r"^ *- `([^`]+)`", part, re.MULTILINE)]
    return modules


def signature(name, function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return name + str(inspect.Signature([p for p in parameters if p.name != "self"])).replace("'", '"')


def name_of(entry):
    return entry.partition("(")[0]


def public_names(module):
    """A class brings the methods and properties that it defines itself."""
    for name in module.__all__:
        yield name
        if inspect.isclass(value := getattr(module, name)):
            members = vars(value).items()
            own = (key for key, member in members if inspect.isroutine(member) or isinstance(member, property))
            yield from (f"{name}.{key}" for key in own if key[0] != "_" and not inherited(value, key))


def inherited(cls, key):
    return key != "forward" and any(hasattr(base, key) for base in cls.__bases__)


def load(name):
    if (package := name.rpartition(".")[2]) in OPTIONAL:
        pytest.importorskip(package)
    return import_module(name)


def resolve(module, path):
    """A dotted name, which may pass through submodules and end in a field."""
    value = module
    for part in path.split("."):
        if inspect.ismodule(value) and not hasattr(value, part):
            import_module(f"{value.__name__}.{part}")
        fields = getattr(value, "__annotations__", {}) if inspect.isclass(value) else {}
        value = fields[part] if part in fields else getattr(value, part)
    return value


@pytest.mark.parametrize(("name", "entries"), documented().items(), ids=list(documented()))
def test_the_entries_match_the_code(name, entries):
    module = load(name)
    assert not set(public_names(module)) - set(map(name_of, entries)), "public, but not in the reference"
    for entry in entries:
        value, first = resolve(module, name_of(entry)), re.match(r"\w+", entry)[0]
        assert first in module.__all__ or inspect.ismodule(getattr(module, first)), f"{first} is not public"
        if "(" in entry or inspect.isroutine(value):
            assert entry == signature(name_of(entry), value)


def test_every_public_module_has_a_section():
    root = Path(sparsetile.__file__).parent
    modules = {"sparsetile", "sparsetile.compat"}
    modules |= {f"sparsetile.compat.{path.parent.name}" for path in root.glob("compat/*/__init__.py")}
    modules |= {f"sparsetile.integrations.{path.stem}" for path in root.glob("integrations/[a-z]*")}
    assert set(documented()) == modules
