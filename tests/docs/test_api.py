"""docs/api.md lists every public name with the signature that it has, every command with its flags, and no others."""

import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import typer

import sparsetile
from sparsetile.cli.app import app

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
OPTIONAL = ("diffusers", "transformers")
FOR_PEFT = {"SparseLinear.compute_dtype", "SparseWeight.data"}
INTERNAL = {"BlockMask.of", "BlockMask.parts"}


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


def fields(cls):
    """Those that are declared, and those that the constructor sets."""
    code = getattr(cls.__init__, "__code__", None)
    return dict.fromkeys([*getattr(cls, "__annotations__", ()), *(code.co_names if code else ())])


def resolve(module, path):
    """A dotted name, which may pass through submodules and end in a field."""
    value = module
    for part in path.split("."):
        if inspect.ismodule(value) and not hasattr(value, part):
            import_module(f"{value.__name__}.{part}")
        is_field = inspect.isclass(value) and not hasattr(value, part)
        value = fields(value)[part] if is_field else getattr(value, part)
    return value


@pytest.mark.parametrize(("name", "entries"), documented().items(), ids=list(documented()))
def test_the_entries_match_the_code(name, entries):
    module = load(name)
    public = set(public_names(module)) - FOR_PEFT - INTERNAL
    assert not public - set(map(name_of, entries)), "public, but not in the reference"
    for entry in entries:
        value, first = resolve(module, name_of(entry)), re.match(r"\w+", entry)[0]
        assert first in module.__all__ or inspect.ismodule(getattr(module, first)), f"{first} is not public"
        if "(" in entry or inspect.isroutine(value):
            assert entry == signature(name_of(entry), value)


def commands(line, command):
    """Each command line that does something, and its flags."""
    flags = {flag for p in command.params for flag in (*p.opts, *p.secondary_opts) if flag.startswith("--")}
    parts = getattr(command, "commands", {})
    if flags or not parts:
        yield line, flags
    for name, part in parts.items():
        yield from commands(f"{line} {name}", part)


def test_the_commands_and_their_flags_match_the_code():
    text = PAGE.read_text()
    groups = dict(re.findall(r"^\| (\*\w+\*) \| (.*) \|$", text, re.MULTILINE))
    listed = {
        line: set(re.findall(r"--[\w-]+", re.sub(r"\*\w+\*", lambda group: groups[group[0]], flags)))
        for line, flags in re.findall(r"^\| `(sparsetile[^`]*)` \|([^|]*)\|", text, re.MULTILINE)
    }
    assert listed == dict(commands("sparsetile", typer.main.get_command(app)))


def test_every_public_module_has_a_section():
    root = Path(sparsetile.__file__).parent
    modules = {"sparsetile", "sparsetile.compat"}
    modules |= {f"sparsetile.compat.{path.parent.name}" for path in root.glob("compat/*/__init__.py")}
    modules |= {f"sparsetile.integrations.{path.stem}" for path in root.glob("integrations/[a-z]*")}
    assert set(documented()) == modules
