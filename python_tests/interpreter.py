"""Spares Triton's interpreter two kinds of work that change no result, and most of its time."""

from dataclasses import replace


def speed_up(monkeypatch):
    from triton.runtime import interpreter

    patched, builder = set(), interpreter.interpreter_builder

    def patch_once(function, original=interpreter._patch_lang):
        """The interpreter patches the language anew at every call of a device function."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return original(function)

    def launch(*args, original=interpreter.GridExecutor.__call__, **kwargs):
        patched.clear()
        return original(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
    # It repeats each integer operation in 64 bits, for an assertion that only `debug` makes.
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    monkeypatch.setattr(builder, "options", options)
