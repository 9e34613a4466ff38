"""Spares Triton's interpreter two chores that take most of its time and change no result."""

import dataclasses


def speed_up():
    from triton.runtime import interpreter

    # It works out whether each integer operation overflowed, for an assertion that only runs with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` at each call of a device function. Once a launch for each module is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        try:
            return launch(*arguments, **keywords)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
