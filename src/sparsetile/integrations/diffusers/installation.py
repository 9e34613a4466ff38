"""Puts a setting on one transformer, and takes it off again."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsetile.integrations._setting import device_of
from sparsetile.integrations.diffusers import parallel
from sparsetile.integrations.diffusers.adapter import Adapter
from sparsetile.integrations.diffusers.attention import Layer, Shares
from sparsetile.integrations.diffusers.layout import LayoutHooks, Pattern
from sparsetile.integrations.diffusers.processor import Route, class_of, original_of, twin_of
from sparsetile.integrations.diffusers.settings import Table

_ATTRIBUTE = "_sparsetile_settings"
"""Of a transformer: its installations, oldest first. Only the last one applies."""


def attention_layers(model: nn.Module, adapter: Adapter | None) -> list[list[Any]]:
    """Each layer's attention modules. Without an adapter, each module that uses diffusers' dispatcher is a layer."""
    if adapter is not None:
        return adapter.layers(model)
    layers = [[module] for module in model.modules() if _dispatches(getattr(module, "processor", None))]
    if not layers:
        raise TypeError(
            f"{type(model).__name__} has no attention processor that uses diffusers' attention dispatcher, "
            "so sparsetile cannot run its attention"
        )
    return layers


def hooks_of(module: nn.Module) -> dict[str, Any]:
    """diffusers' own, by name."""
    return getattr(getattr(module, "_diffusers_hook", None), "hooks", {})


def _dispatches(processor: Any) -> bool:
    if not callable(processor):
        return False
    base = class_of(processor)
    code = getattr(inspect.unwrap(base.__call__), "__code__", None)
    return hasattr(base, "_attention_backend") or "dispatch_attention_fn" in getattr(code, "co_names", ())


def _check_class(layer: str, processor: type) -> None:
    if not inspect.isfunction(processor.__call__):
        raise TypeError(f"{layer} has a {processor.__name__} as its processor; wrap it in a class with a __call__")
    if getattr(processor, "_attention_backend", None) == "flex":
        raise TypeError(f"{layer} has the processor {processor.__name__}, which runs only on FlexAttention")


def _set_processor(module: Any, processor: Any) -> None:
    if hasattr(type(module), "set_processor"):
        type(module).set_processor(module, processor)
    else:
        module.processor = processor


class Installation:
    """Its constructor refuses what cannot run, and changes nothing."""

    def __init__(
        self,
        model: nn.Module,
        adapter: Adapter | None,
        layers: list[list[Any]],
        patterns: list[Pattern | None],
        precision: str | None,
        tables: Sequence[Table] = (),
        kind: type[Layer] = Layer,
    ) -> None:
        """`tables` holds the calibrated `top_p` of each module in `layers`."""
        self._model, self._adapter = model, adapter
        names = {module: f"{type(model).__name__}.{name}" for name, module in model.named_modules()}
        self.layers = [
            kind(names[modules[0]], pattern, precision, device_of(modules[0]))
            for modules, pattern in zip(layers, patterns, strict=True)
        ]
        pattern = next((pattern for pattern in patterns if pattern is not None), None)
        every = (module for modules in layers for module in modules)
        shares = {module: Shares(table, device_of(module)) for module, table in zip(every, tables, strict=False)}
        self._routes = {
            module: Route(layer, adapter, pattern is not None, shares.get(module))
            for modules, layer in zip(layers, self.layers, strict=True)
            for module in modules
        }
        for module, route in self._routes.items():
            self._check(module, route)
        self._layout = None
        if adapter is not None and pattern is not None:
            self._layout = LayoutHooks(model, adapter, pattern, {names[module]: module for module in self._routes})
        self._hooks: list[RemovableHandle] = []
        self._swaps: dict[Any, tuple[Any, Any]] = {}  # each module's own processor, and its twin

    def push(self) -> None:
        earlier = getattr(self._model, _ATTRIBUTE, ())
        if earlier:
            earlier[-1]._uninstall()
        self._install()
        setattr(self._model, _ATTRIBUTE, (*earlier, self))

    def remove(self) -> None:
        settings = getattr(self._model, _ATTRIBUTE, ())
        others = tuple(setting for setting in settings if setting is not self)
        if settings and settings[-1] is self:
            self._uninstall()
            if others:
                others[-1]._install()
        if others:
            setattr(self._model, _ATTRIBUTE, others)
        elif settings:
            delattr(self._model, _ATTRIBUTE)

    def _check(self, module: Any, route: Route) -> None:
        name, base = route.layer.name, class_of(module.processor)
        parallel.check_context(name, parallel.context_of(module.processor))
        _check_class(name, base)
        if route.adapter is not None and route.has_layout and not route.adapter.knows(base):
            route.adapter.place_of_rotary(name, base)
        if any(getattr(hook, "skip_attention_scores", False) for hook in hooks_of(module).values()):
            raise ValueError(f"{name} has diffusers' skip_attention_scores, which replaces its attention too")

    def _install(self) -> None:
        self._hooks = [] if self._layout is None else self._layout.register()
        for module in self._routes:
            self._swap(module, module.processor)
            if hasattr(type(module), "set_processor"):  # Loading an IP-Adapter calls it, for one.
                module.set_processor = functools.partial(self._swap, module)

    def _swap(self, module: Any, processor: Any) -> None:
        route, base = self._routes[module], class_of(processor)
        _check_class(route.layer.name, base)
        self._swaps[module] = original_of(processor), (twin := twin_of(processor))
        module.sparsetile_route = route._replace(knows_processor=bool(route.adapter and route.adapter.knows(base)))
        _set_processor(module, twin)

    def _uninstall(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for module, (own, twin) in self._swaps.items():
            del module.sparsetile_route
            vars(module).pop("set_processor", None)
            if module.processor is twin:
                _set_processor(module, own)
